/* A module that holds nothing but the kernels' addresses. */
#include <Python.h>

typedef void loop(char **args, const intptr_t *dims, const intptr_t *steps, void *data);
loop add_int16, dense_panel;

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_loops", .m_size = -1};

static int add_address(PyObject *module, const char *name, loop *function)
{
    PyObject *address = PyLong_FromVoidPtr((void *)function);
    int status = PyModule_AddObjectRef(module, name, address);
    Py_XDECREF(address);
    return status;
}

PyMODINIT_FUNC PyInit__loops(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_address(module, "add_int16", add_int16) < 0 ||
                   add_address(module, "dense_panel", dense_panel) < 0))
        Py_CLEAR(module);
    return module;
}

/* A module that holds nothing but the loop's address. */
#include <Python.h>

void add_int16(char **args, const intptr_t *dims, const intptr_t *steps, void *data);

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_loops", .m_size = -1};

PyMODINIT_FUNC PyInit__loops(void)
{
    PyObject *module = PyModule_Create(&definition);
    PyObject *address = PyLong_FromVoidPtr((void *)add_int16);
    if (module && PyModule_AddObjectRef(module, "add_int16", address) < 0)
        Py_CLEAR(module);
    Py_XDECREF(address);
    return module;
}

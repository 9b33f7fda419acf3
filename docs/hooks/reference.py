"""A MkDocs hook that fills the pages of docs/api/ with an entry for each public name.

The names come from the imported modules, since some are imported lazily. mkdocstrings renders the
entries from the source, but for the operators, whose signatures exist only at run time.
"""

import importlib
import inspect
import json
import re

import ukernel as uk

# The rest of the page is a note for those who read it on a forge.
PLACEHOLDER = re.compile(r"<!-- reference: (\S+) -->.*", re.DOTALL)

LIFECYCLE = "validate configure explain problem implementation register implementations"
# Classes that ukernel makes for its users. Their constructors and other members are internal.
HANDED_OUT = {
    "Activation": "table entries",
    "Dispatched": f"{LIFECYCLE} pinned of",
    "Explanation": "",
    "Fused": "",
    "Kernel": "output outputs is_native window assembly",
    "Launch": "call memory keep repeat blocks cases is_worth_sharing",
    "Operator": LIFECYCLE,
    "Problem": "output operands size take_over",
    "Report": "full as_dict to_json",
    "Result": "",
    "Selector": "why_not",
    "Slide": "reach count margins",
    "Strided": "itemsize ndim size is_contiguous sliced at split with_axes broadcast_to",
    "Subject": "check",
    "Trial": "",
    "Tuning": "as_dict",
    "Vec": "to wrap view spread pick",
    "View": "ndim loading storing transposed reshaped unless prefetch",
    "Watch": "calls as_dict",
    "Window": "shape size slices split",
}
# Other classes of which only some members are public.
PARTLY_PUBLIC = {
    "Accuracy": "",
    "Cpu": "from_cpuinfo has note without",
    "NativeLoop": "",
    "Quantization": "",
    "Registry": "add add_target on_first_use with_same_bits",
    "Rows": "add_to",
    "TensorInfo": "of ndim size",
}
PUBLIC_MEMBERS = HANDED_OUT | PARTLY_PUBLIC


def public_names(module):
    """A module's public names with their values, but for modules and operators that it imports."""
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {
        name: value
        for name, value in values.items()
        if not inspect.ismodule(value) and isinstance(value, uk.Operator) == (module is uk.ops)
    }


def has_its_own_entry(value):
    """Constants and aliases have no docstrings, so that of their module describes them."""
    home = getattr(inspect.unwrap(value), "__module__", "")
    is_definition = inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))
    return is_definition and home.startswith("ukernel")


def entry(path, **options):
    return f"::: {path}\n    options: {json.dumps(options)}"


def definition_entry(module, name):
    options = {"merge_init_into_class": name not in HANDED_OUT, "filters": ["!^_"]}
    if name in PUBLIC_MEMBERS:
        members = PUBLIC_MEMBERS[name].split() or False
        options |= {"members": members, "inherited_members": members}
    # Where a function has the name of its module, mkdocstrings would find the module.
    home = getattr(module, name).__module__
    package = home if home.endswith(f".{name}") else module.__name__
    return entry(f"{package}.{name}", **options)


def operator_entry(name, operator):
    signature = inspect.signature(operator)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    call = f"{name}{inspect.Signature(bare)}"
    return f"## {name}\n\n```python\n{call}\n```\n\n{inspect.getdoc(operator)}"


def reference(module_name):
    """The Markdown of a module's reference."""
    module = importlib.import_module(module_name)
    names = public_names(module)
    if module is uk.ops:
        return "\n\n".join(operator_entry(name, value) for name, value in names.items())
    overview = entry(module_name, members=False, show_root_heading=False, show_root_toc_entry=False)
    definitions = [name for name, value in names.items() if has_its_own_entry(value)]
    return "\n\n".join([overview, *(definition_entry(module, name) for name in definitions)])


def on_page_markdown(markdown, **_):
    return PLACEHOLDER.sub(lambda found: reference(found[1]), markdown)

"""What a name in the program's source says about a value that passes through it. See `uses`."""

import re

# These bring a tensor's value to Python.
READERS = {"item", "tolist", "cpu", "numpy", "to", "equal", "allclose", "is_nonzero", "float", "bool", "int"}
READERS |= {"any", "all"}
TO_WHOLE = {"int", "bool", "long", "round", "ceil", "floor", "argmax", "argmin", "argsort", "nonzero"}
TO_FLOAT = {"float", "mean", "average", "std"}
FINITENESS = {"isnan", "isinf", "isfinite"}
UPLOADS = {"tensor", "as_tensor", "from_numpy", "LongTensor", "cuda"}
# These put their argument into the object whose method they are.
COLLECTS = {"append", "extend", "add", "update", "insert", "setdefault", "put"}
# These describe a value, and give none of it.
DESCRIBES = {"size", "element_size", "data_ptr", "keys", "dim", "numel", "len", "isinstance", "type"}
# Attributes that hold the value itself.
PARTS = {"data", "T", "real", "values", "indices"}
ALLOCATE_NOTHING = {"item", "float", "int", "len", "min", "max", "round", "exit", "zero_grad", "time", "join"}
# These put a value on a screen, in a log or in a file, or score a prediction.
REPORTS = re.compile(
    r"p?print\w*|\w*log(_\w+|ger|s)?|debug|info|warn\w*|error|exception|write\w*|format|str|repr|\w*save\w*"
    r"|dumps?|add_(scalars?|histogram|text|batch)|set_(postfix|description)\w*|(batch_)?decode|report\w*|plot"
    r"|\w*(metric|accuracy|confusion|f1)\w*"
)
HOST_PACKAGES = {"builtins", "collections", "math", "statistics", "numpy", "scipy", "sklearn", "pandas"}
HOST_PACKAGES |= {"matplotlib"}

/* Reads element types from DLPack, buffer formats and NumPy descriptors. */
#include "python/tensor/dtypes.h"

static ost_type sized(ost_dl_dtype given, ost_type of_8, ost_type of_16, ost_type of_32,
                      ost_type of_64)
{
    return given.bits == 8    ? of_8
           : given.bits == 16 ? of_16
           : given.bits == 32 ? of_32
           : given.bits == 64 ? of_64
                              : OST_OPAQUE;
}

static ost_type known_type(ost_dl_dtype given)
{
    if (given.code >= OST_DL_FIRST_FLOAT8 && given.code <= OST_DL_LAST_FLOAT8 && given.bits == 8)
        return (ost_type)(OST_FLOAT8_E3M4 + given.code - OST_DL_FIRST_FLOAT8);
    switch (given.code) {
    case OST_DL_INT:
        return sized(given, OST_INT8, OST_INT16, OST_INT32, OST_INT64);
    case OST_DL_UINT:
        return sized(given, OST_UINT8, OST_UINT16, OST_UINT32, OST_UINT64);
    case OST_DL_FLOAT:
        return sized(given, OST_OPAQUE, OST_FLOAT16, OST_FLOAT32, OST_FLOAT64);
    case OST_DL_BFLOAT:
        return given.bits == 16 ? OST_BFLOAT16 : OST_OPAQUE;
    case OST_DL_COMPLEX:
        return given.bits == 128
                   ? OST_COMPLEX128
                   : sized(given, OST_OPAQUE, OST_OPAQUE, OST_COMPLEX32, OST_COMPLEX64);
    case OST_DL_BOOL:
        return given.bits == 8 ? OST_BOOL : OST_OPAQUE;
    default:
        return OST_OPAQUE;
    }
}

int ost_py_dtype_from_dlpack(ost_dl_dtype given, ost_dtype *dtype)
{
    const ost_type type = given.lanes == 1 ? known_type(given) : OST_OPAQUE;
    if (type != OST_OPAQUE) {
        *dtype = ost_dtype_of(type);
        return 0;
    }
    const uint32_t bits = (uint32_t)given.bits * given.lanes;
    if (bits == 0 || bits % 8) {
        PyErr_Format(PyExc_ValueError, "its elements have %u bits; view it as uint8", bits);
        return -1;
    }
    char name[32];
    snprintf(name, sizeof name, "dlpack %d %d", given.code, given.bits);
    *dtype = ost_dtype_named(name, bits / 8);
    return 0;
}

static bool holds_objects(const char *format)
{
    /* Field names stand between colons. */
    for (bool in_name = false; *format; format++) {
        in_name ^= *format == ':';
        if (!in_name && *format == 'O')
            return true;
    }
    return false;
}

/* DLPack's code for a format of one native number, or -1. */
static int number_code(const char *format)
{
    if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>'))
        format++;
    if (strcmp(format, "Zf") == 0 || strcmp(format, "Zd") == 0 || strcmp(format, "F") == 0 ||
        strcmp(format, "D") == 0)
        return OST_DL_COMPLEX;
    if (strlen(format) != 1)
        return -1;
    return strchr("bhilqn", *format)    ? OST_DL_INT
           : strchr("BHILQNc", *format) ? OST_DL_UINT
           : strchr("efd", *format)     ? OST_DL_FLOAT
           : *format == '?'             ? OST_DL_BOOL
                                        : -1;
}

int ost_py_dtype_from_format(const char *format, Py_ssize_t size, ost_dtype *dtype)
{
    format = format ? format : "B";
    if (holds_objects(format) || size < 0 || size > INT32_MAX) {
        PyErr_Format(PyExc_ValueError, "its elements (format '%s') cannot be sent as bytes",
                     format);
        return -1;
    }
    const int code = number_code(format);
    /* ctypes gives unions and packed structures the format of a byte, whatever their size. */
    if (code >= 0 && size <= 16 && (size == 1 || strcmp(format, "B") != 0))
        return ost_py_dtype_from_dlpack((ost_dl_dtype){(uint8_t)code, (uint8_t)(size * 8), 1},
                                        dtype);
    *dtype = ost_dtype_named(format, (uint32_t)size);
    return 0;
}

int ost_py_dtype_from_numpy(PyObject *descriptor, ost_dtype *dtype)
{
    /* NumPy has one descriptor object for each plain type, so comparing pointers nearly always
     * hits, and is quicker than having it write out a format. */
    static struct {
        PyObject *descriptor;
        ost_dtype dtype;
    } recent[16];
    static size_t oldest;
    for (size_t i = 0; i < OST_LENGTH(recent); i++) {
        if (recent[i].descriptor == descriptor) {
            *dtype = recent[i].dtype;
            return 0;
        }
    }
    PyObject *described =
        ost_py_call_helper("orthostrat._interop.tensors", "describe_dtype", "(O)", descriptor);
    const char *name;
    int size;
    const bool parsed = described && PyArg_ParseTuple(described, "si", &name, &size);
    if (parsed) {
        const size_t slot = oldest++ % OST_LENGTH(recent);
        *dtype = recent[slot].dtype = ost_dtype_named(name, (uint32_t)size);
        Py_XSETREF(recent[slot].descriptor, Py_NewRef(descriptor));
    }
    Py_XDECREF(described);
    return parsed ? 0 : -1;
}

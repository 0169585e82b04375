/* Compiles only if python/tensor/ndarray.h agrees with NumPy's own header. */
#include "python/tensor/ndarray.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/ndarraytypes.h>
#include <stddef.h>

#define SAME(ours, theirs)                                                                  \
    _Static_assert(offsetof(ost_ndarray, ours) == offsetof(PyArrayObject_fields, theirs) && \
                       _Alignof(__typeof__(((ost_ndarray *)0)->ours)) ==                    \
                           _Alignof(__typeof__(((PyArrayObject_fields *)0)->theirs)),       \
                   #ours)

SAME(data, data);
SAME(ndim, nd);
SAME(dims, dimensions);
SAME(strides, strides);
SAME(descriptor, descr);
SAME(flags, flags);
_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "dims");
_Static_assert(OST_NDARRAY_WRITEABLE == NPY_ARRAY_WRITEABLE, "flags");

#include "op/tensor.h"

#include <inttypes.h>
#include <stdio.h>

ost_status ost_tensor_set_shape(ost_tensor *tensor, ost_shape shape, const int64_t *strides,
                                int64_t stride_unit, ost_error *error)
{
    if (shape.ndim < 0 || shape.ndim > OST_MAX_DIMS)
        return ost_fail(error, OST_ERR_VALUE, "it has %d dimensions; the limit is %d", shape.ndim,
                        OST_MAX_DIMS);
    int64_t count = 1, bytes;
    bool in_order = true;
    for (int32_t k = shape.ndim - 1; k >= 0; k--) {
        const int64_t extent = tensor->dims[k] = shape.dims[k];
        if (strides && extent != 1 && strides[k] != count * stride_unit)
            in_order = false;
        if (extent < 0 || __builtin_mul_overflow(count, extent, &count) ||
            __builtin_mul_overflow(count, tensor->dtype.size, &bytes))
            return ost_fail(error, OST_ERR_VALUE, "it has the impossible shape %s",
                            ost_shape_name(shape).text);
    }
    tensor->ndim = shape.ndim;
    tensor->count = (size_t)count;
    tensor->contiguous = in_order || count == 0 || tensor->dtype.size == 0;
    for (int32_t k = 0; !tensor->contiguous && k < shape.ndim; k++)
        tensor->steps[k] = shape.dims[k] > 1 ? strides[k] * (tensor->dtype.size / stride_unit) : 0;
    return OST_OK;
}

size_t ost_shape_count(ost_shape shape)
{
    size_t count = 1;
    for (int32_t k = 0; k < shape.ndim; k++)
        count *= (size_t)shape.dims[k];
    return count;
}

bool ost_shape_equal(ost_shape a, ost_shape b)
{
    if (a.ndim != b.ndim)
        return false;
    for (int32_t k = 0; k < a.ndim; k++)
        if (a.dims[k] != b.dims[k])
            return false;
    return true;
}

ost_shape_text ost_shape_name(ost_shape shape)
{
    ost_shape_text name = {"("};
    for (int32_t k = 0; k < shape.ndim; k++)
        ost_text_append(name.text, sizeof name.text, "%s%" PRId64, k ? ", " : "", shape.dims[k]);
    ost_text_append(name.text, sizeof name.text, shape.ndim == 1 ? ",)" : ")");
    return name;
}

ost_name ost_device_name(int32_t device)
{
    ost_name name;
    if (device < 0)
        snprintf(name.text, sizeof name.text, device == OST_CPU ? "the host" : "a CUDA device");
    else
        snprintf(name.text, sizeof name.text, "CUDA device %d", device);
    return name;
}

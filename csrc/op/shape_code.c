#include "op/shape_code.h"

#include "base/hash.h"

/* Below the number of dimensions come a flag and then the dimensions in equal fields, or with the
 * flag their hash. */
enum { MOST_DIMS = 15, FIELDS_BITS = OST_SHAPE_CODE_NDIM_SHIFT - 1, IS_HASHED = 1U << FIELDS_BITS };

uint32_t ost_shape_encode(ost_shape shape)
{
    const uint32_t ndim = shape.ndim < MOST_DIMS ? (uint32_t)shape.ndim : MOST_DIMS;
    const uint32_t width = FIELDS_BITS / (ndim - 1);
    uint64_t fields = 0, all_bits = 0;
    for (int32_t k = 1; k < shape.ndim; k++) {
        fields = fields << width | (uint64_t)(shape.dims[k] - 1);
        all_bits |= (uint64_t)(shape.dims[k] - 1);
    }
    if (all_bits >> width || shape.ndim > MOST_DIMS) {
        for (int32_t k = 1; k < shape.ndim; k++)
            fields = ost_hash_add(fields, (uint64_t)shape.dims[k]);
        fields = IS_HASHED | fields % IS_HASHED;
    }
    return ndim << OST_SHAPE_CODE_NDIM_SHIFT | (uint32_t)fields;
}

ost_shape_text ost_shape_code_name(uint32_t code, uint64_t count)
{
    ost_shape_text name = {""};
    const uint32_t ndim = ost_shape_code_ndim(code);
    if (code & IS_HASHED || ndim < 2) {
        ost_text_append(name.text, sizeof name.text, "a shape of %u dimensions with hash %07x",
                        ndim, code % IS_HASHED);
        return name;
    }
    const uint32_t width = FIELDS_BITS / (ndim - 1);
    int64_t dims[MOST_DIMS] = {(int64_t)count};
    for (uint32_t k = ndim - 1; k > 0; k--, code >>= width) {
        dims[k] = 1 + code % (1U << width);
        dims[0] /= dims[k];
    }
    ost_text_append(name.text, sizeof name.text, "shape %s",
                    ost_shape_name((ost_shape){(int32_t)ndim, dims}).text);
    return name;
}

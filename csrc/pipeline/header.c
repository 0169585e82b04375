#include "pipeline/header.h"

#include <string.h>

enum { MAGIC = 0x70706831 };

/* An item's first word. */
typedef struct {
    uint8_t is_present, on_device;
    uint16_t type;
    uint32_t ndim;
} item_head;

_Static_assert(sizeof(item_head) == sizeof(int64_t), "an item's head is one word");

void ost_header_init(ost_header *header, bool is_tuple)
{
    *header = (ost_header){.magic = MAGIC, .is_tuple = is_tuple};
}

ost_status ost_header_add(ost_header *header, const ost_tensor *tensor, ost_error *error)
{
    item_head head = {0};
    if (tensor && !tensor->contiguous)
        return ost_fail(error, OST_ERR_VALUE,
                        "has shape %s and is not C-contiguous; return a contiguous copy",
                        ost_shape_name(ost_tensor_shape(tensor)).text);
    if (tensor && tensor->dtype.type == OST_OPAQUE)
        return ost_fail(error, OST_ERR_VALUE, "has elements of %s, which cannot be named to empty",
                        ost_dtype_name(tensor->dtype).text);
    if (tensor)
        head = (item_head){.is_present = true,
                           .on_device = tensor->device != OST_CPU,
                           .type = (uint16_t)tensor->dtype.type,
                           .ndim = (uint32_t)tensor->ndim};
    if (header->used + 1 + head.ndim > OST_HEADER_WORDS)
        return ost_fail(error, OST_ERR_VALUE,
                        "is past the limit: a tuple's items and their dimensions may number %d",
                        OST_HEADER_WORDS);
    memcpy(&header->words[header->used++], &head, sizeof head);
    for (uint32_t i = 0; i < head.ndim; i++)
        header->words[header->used++] = tensor->dims[i];
    header->count++;
    return OST_OK;
}

static item_head head_at(const ost_header *header, size_t at)
{
    item_head head;
    memcpy(&head, &header->words[at], sizeof head);
    return head;
}

bool ost_header_is_valid(const ost_header *header)
{
    if (header->magic != MAGIC || header->used > OST_HEADER_WORDS)
        return false;
    size_t at = 0, count = 0;
    for (; at < header->used; at += 1 + head_at(header, at).ndim, count++)
        if (head_at(header, at).type >= OST_TYPE_COUNT || head_at(header, at).ndim > OST_MAX_DIMS)
            return false;
    return at == header->used && count == header->count && (header->is_tuple || count == 1);
}

ost_header_item ost_header_read(const ost_header *header, size_t *at)
{
    const item_head head = head_at(header, *at);
    const ost_shape shape = {(int32_t)head.ndim, header->words + *at + 1};
    *at += 1 + head.ndim;
    return (ost_header_item){.is_present = head.is_present,
                             .on_device = head.on_device,
                             .type = head.type,
                             .shape = shape};
}

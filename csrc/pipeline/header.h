/* The header that goes before each transfer between stages, so that the receiver can make tensors
 * to receive into. It has one size, holds no pointers, and travels as bytes. */
#ifndef OST_PIPELINE_HEADER_H
#define OST_PIPELINE_HEADER_H

#include "op/tensor.h"

/* An absent item takes one word, and a tensor one more for each dimension. */
enum { OST_HEADER_WORDS = 510 };

typedef struct {
    uint32_t magic;
    uint32_t is_tuple; /* or else it has one item */
    uint32_t count, used;
    int64_t words[OST_HEADER_WORDS];
} ost_header;

typedef struct {
    bool is_present, on_device;
    ost_type type;
    ost_shape shape; /* points into the header */
} ost_header_item;

void ost_header_init(ost_header *header, bool is_tuple);
/* Adds a tensor, or with NULL an absent item. OST_ERR_VALUE says why it cannot be sent, in words
 * that follow "a tensor that". */
OST_CHECKED ost_status ost_header_add(ost_header *header, const ost_tensor *tensor,
                                      ost_error *error);

/* Whether bytes that have arrived are a header, so that its `count` items can be read. */
bool ost_header_is_valid(const ost_header *header);
/* Reads the item at word `*at`, which is 0 for the first, and moves that on to the next. */
ost_header_item ost_header_read(const ost_header *header, size_t *at);

#endif

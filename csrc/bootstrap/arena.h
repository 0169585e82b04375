/* The arena: memory for tensors that node-local peers can map, and so read without a copy.
 *
 * A process has one anonymous file, and each block is a range of it. Freeing a block punches a hole
 * there, and the range is not used again. Where the kernel cannot punch holes, later blocks reuse
 * the range, so a peer may see one start with several lengths. The range of a block that was
 * withdrawn from is never reused, so a peer that writes late cannot harm a later block.
 *
 * A forked child has none of the blocks: touching one there is a segmentation fault, where sharing
 * it would be a silent race. Any thread may call. */
#ifndef OST_BOOTSTRAP_ARENA_H
#define OST_BOOTSTRAP_ARENA_H

#include "base/segment.h"

/* How another process finds an address. */
typedef struct {
    int32_t pid, descriptor; /* of the file; the pid is never 0 */
    uint32_t inode, block_pages;
    uint64_t block_start, start; /* in the file */
} ost_arena_address;

/* Zeroed, page-aligned and reserved now. */
OST_CHECKED ost_status ost_arena_allocate(size_t bytes, char **data, ost_error *error);
/* Bytes that a peer may still write to must have been withdrawn. */
void ost_arena_free(char *data);

/* False, at no cost, in a process that has never allocated a block. */
bool ost_arena_is_in_use(void);
/* False unless all of those bytes lie in one block that is still shared. */
bool ost_arena_locate(const char *data, size_t bytes, ost_arena_address *address);

/* Puts private, zeroed pages in the place of all that those bytes touch, so that no peer can write
 * to them any more. Their block is not shared from then on. */
void ost_arena_withdraw(char *data, size_t bytes);

/* For when a peer may still read blocks after they are freed. It then reads other bytes, where it
 * could get a SIGBUS. */
void ost_arena_keep_readable(void);

/* Maps the whole block of a peer's address. False if this process may not look into that one. */
bool ost_arena_map(const ost_arena_address *address, ost_segment *mapping);

#endif

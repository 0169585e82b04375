/* Ways of copying that beat ost_copy where the data is not in cache. */
#ifndef OST_OP_COPYING_H
#define OST_OP_COPYING_H

#include <stddef.h>

/* Writes straight to memory. The bytes are visible to whoever sees a later store of this thread's.
 */
void ost_copy_past_caches(char *to, const char *from, size_t bytes);

/* Empties `buffer` into `out` and refills it from `in`. In one pass, the wait for each of the two
 * hides the wait for the other. None of the three may overlap. */
void ost_copy_out_and_in(char *out, char *buffer, const char *in, size_t bytes);

#endif

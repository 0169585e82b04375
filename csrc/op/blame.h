/* The one rule for who is at fault when members disagree. */
#ifndef OST_OP_BLAME_H
#define OST_OP_BLAME_H

#include "base/error.h"

/* What one member holds. A negative rank takes no part. */
typedef struct {
    int32_t rank;
    uint64_t value;
} ost_vote;

typedef ost_vote ost_vote_reader(const void *context, int32_t member);

/* Sets the culprits of `error` to the ranks whose value is not the commonest one, or to all of them
 * if two values tie for that. Returns the first member that holds the commonest value, or -1 in a
 * tie. If all agree there are no culprits, and the time is linear. */
int32_t ost_blame_minority(int32_t size, ost_vote_reader *read, const void *context,
                           ost_error *error);

#endif

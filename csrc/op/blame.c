#include "op/blame.h"

/* How many members hold the value of `member`, or 0 if an earlier one does and stands for them. */
static int32_t count_equal(int32_t size, ost_vote_reader *read, const void *context, int32_t member)
{
    const ost_vote own = read(context, member);
    int32_t count = 0;
    for (int32_t other = 0; own.rank >= 0 && other < size; other++) {
        const ost_vote vote = read(context, other);
        if (vote.rank < 0 || vote.value != own.value)
            continue;
        if (other < member)
            return 0;
        count++;
    }
    return count;
}

int32_t ost_blame_minority(int32_t size, ost_vote_reader *read, const void *context,
                           ost_error *error)
{
    int32_t commonest = -1, most = 0;
    for (int32_t member = 0; member < size; member++) {
        const int32_t count = count_equal(size, read, context, member);
        if (count < most)
            continue;
        commonest = count > most ? member : -1;
        most = count;
    }
    error->culprit_count = 0;
    for (int32_t member = 0; member < size; member++) {
        const ost_vote vote = read(context, member);
        if (vote.rank >= 0 && (commonest < 0 || vote.value != read(context, commonest).value))
            ost_error_blame(error, vote.rank);
    }
    return commonest;
}

/* The control link: a device communicator that carries barriers and objects, as sums of 64-bit
 * words in pinned CPU memory. So it allocates no device memory for a call, and waits for no stream.
 *
 * It is apart from a group's own device link, since CPU and CUDA collectives are ordered
 * separately. All groups with the same members share it, and only the job's training thread uses
 * it. */
#ifndef OST_PYTHON_COLLECTIVES_CONTROL_LINK_H
#define OST_PYTHON_COLLECTIVES_CONTROL_LINK_H

#include "python/collectives/work.h"

enum { OST_CONTROL_WORDS = 1 << 17 };

/* One call's use of the link. */
typedef struct {
    ost_py_work *work; /* of the latest sum; it outlives the call if the device still has it */
    uint64_t *words;   /* OST_CONTROL_WORDS of them, once it is prepared */
} ost_control;

/* These three need the GIL. */

/* Sends nothing. */
int ost_control_begin(ost_control *control, ost_py_group *group);
/* If a sum is unfinished, it aborts the link without telling the other members, and the job's
 * barriers and objects keep to the store from then on. */
void ost_control_end(ost_control *control);
/* For a communicator that has been closed: closes its control link, unless another uses it. */
int ost_control_close(ost_comm *closed);

/* Sets `words`. It may wait for the device. */
OST_CHECKED ost_status ost_control_prepare(ost_control *control, ost_error *error);
bool ost_control_is_connected(const ost_control *control);

/* Starts to sum the first `count` words over the members, in place, and connects if need be. Test
 * or wait for `work->request` afterwards. */
OST_CHECKED ost_status ost_control_launch(ost_control *control, size_t count, int64_t timeout,
                                          ost_waiter *waiter, ost_error *error);

#endif

/* Keeps param_shard in step with weights that the program changes, as by loading them.
 *
 * `known` holds this rank's part of the weights as they were when the model and the shard last
 * agreed. A weight that differs from `known` was changed in the model. A master weight that differs
 * from it was changed in the shard. */
#include "python/training/sharded.h"

#include "python/errors.h"
#include "training/merge.h"

enum { CHUNK = 1 << 18 /* elements */, WIDEST = 8 };

static ost_merge merge_of(const ost_py_sharded *self, size_t index)
{
    const ost_flat_piece held = ost_py_sharded_segment(self, index);
    const ost_dtype dtype = self->params.metas[index].dtype;
    const ost_py_buffer *shard = self->param_shard, *known = self->known;
    const char *weights = self->params.items[index].data;
    /* A narrower parameter fills only the start of its room in `known`. */
    return (ost_merge){.master = ost_py_buffer_at(shard, shard->type, held.offset),
                       .known = ost_py_buffer_at(known, known->type, held.offset),
                       .weights = weights ? weights + held.start * dtype.size : NULL,
                       .count = held.stop - held.start,
                       .master_type = shard->type,
                       .type = dtype.type};
}

int ost_py_sharded_prepare_merges(const ost_py_sharded *self)
{
    ost_error error;
    return self->base.device == OST_CPU
               ? 0
               : ost_py_check(ost_merge_prepare(self->base.device, &error), &error);
}

int ost_py_sharded_mark_synced(ost_py_sharded *self)
{
    size_t count = 0;
    for (size_t i = 0; i < self->params.count; i++) {
        const ost_merge each = merge_of(self, i);
        if (each.count)
            self->conversions[count++] =
                (ost_conversion){each.known, each.master, each.count, each.type, each.master_type};
    }
    return ost_py_convert(self->base.device, self->conversions, count, 1, self->staging->stream);
}

/* Returns 1 if the master has changed, or if a CUDA graph capture prevents reading it. */
static int master_has_changed(const ost_py_sharded *self, const ost_merge *merge)
{
    const int32_t device = self->base.device;
    if (device == OST_CPU)
        return ost_merge_master_has_changed(merge);
    const size_t wide = ost_dtype_of(merge->master_type).size;
    const size_t size = ost_dtype_of(merge->type).size, room = (size_t)CHUNK * WIDEST;
    ost_merge copy = *merge;
    if (!(copy.master = PyMem_Malloc(2 * room))) {
        PyErr_NoMemory();
        return -1;
    }
    copy.known = copy.master + room;
    void *stream = self->staging->stream;
    int result = 0;
    for (size_t at = 0; result == 0 && at < merge->count; at += CHUNK) {
        copy.count = merge->count - at < CHUNK ? merge->count - at : CHUNK;
        result = ost_py_download(device, copy.master, merge->master + at * wide, copy.count * wide,
                                 stream);
        if (result == 0)
            result = ost_py_download(device, copy.known, merge->known + at * size,
                                     copy.count * size, stream);
        if (result == 0)
            result = ost_merge_master_has_changed(&copy);
    }
    PyMem_Free(copy.master);
    return result;
}

int ost_py_sharded_take_changes(ost_py_sharded *self, size_t index, bool in_a_step)
{
    const ost_merge merge = merge_of(self, index);
    const int stays = merge.count == 0 ? 1 : in_a_step ? 0 : master_has_changed(self, &merge);
    if (stays)
        return stays < 0 ? -1 : 0;
    ost_error error;
    const int32_t device = self->base.device;
    if (device != OST_CPU)
        return ost_py_check(ost_merge_launch(device, &merge, self->staging->stream, &error),
                            &error);
    PyThreadState *saved = merge.count >= OST_PY_ELEMENTS_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
    ost_merge_run(&merge);
    if (saved)
        PyEval_RestoreThread(saved);
    return 0;
}

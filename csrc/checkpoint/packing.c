/* A strided tensor on a device passes through CPU memory, one box of its elements at a time. */
#include "checkpoint/packing.h"

#include <stdlib.h>

#include "checkpoint/strided.h"
#include "device/copies.h"

/* Each copy waits for the device, which takes about as long as moving this much more. */
enum { BYTES_PER_WAIT = 64 << 10 };

static void copy_on_host(const ost_tensor *tensor, ost_packed packed, char *extent_data,
                         bool is_write)
{
    if (is_write)
        ost_strided_unpack(tensor, packed.start, packed.stop, extent_data, packed.data);
    else
        ost_strided_pack(tensor, packed.start, packed.stop, extent_data, packed.data);
}

static ost_status copy_bytes(int32_t device, char *on_device, char *on_host, size_t bytes,
                             bool is_upload, void *stream, ost_error *error)
{
    return is_upload ? ost_cuda_upload(device, on_device, on_host, bytes, stream, error)
                     : ost_cuda_download(device, on_host, on_device, bytes, stream, error);
}

/* Copies between a box and its compact form. */
static ost_status copy_planes(const ost_tensor *box, const ost_tensor *compact, char *compact_data,
                              bool is_upload, void *stream, ost_error *error)
{
    char *memory = box->data + ost_strided_extent(box, 0, box->count).first;
    const ost_planes planes = ost_strided_planes(box, compact->steps);
    for (size_t number = 0; number < planes.count; number++) {
        const ost_distance at = ost_planes_offset(&planes, number);
        const ost_cuda_rows rows = {memory + at.strided,  compact_data + at.compact,
                                    planes.pitch.strided, planes.pitch.compact,
                                    planes.width,         planes.height};
        OST_TRY(rows.device_pitch ? ost_cuda_copy_rows(box->device, &rows, is_upload, stream, error)
                                  : copy_bytes(box->device, rows.on_device, rows.on_host,
                                               rows.width, is_upload, stream, error));
    }
    return OST_OK;
}

/* Unless the gaps are wide, one copy of all that a box spans is faster than copying its rows. */
static bool downloads_extent(const ost_tensor *box)
{
    if (ost_strided_may_alias(box))
        return true;
    ost_tensor compact = *box;
    ost_strided_compact(&compact);
    return ost_strided_extent(box, 0, box->count).bytes <=
           4 * box->count * box->dtype.size +
               (ost_strided_planes(box, compact.steps).count - 1) * BYTES_PER_WAIT;
}

static ost_status copy_box(const ost_tensor *box, ost_packed packed, bool is_write, void *stream,
                           ost_error *error)
{
    const bool is_compact = is_write || !downloads_extent(box);
    ost_tensor on_host = *box;
    if (is_compact)
        ost_strided_compact(&on_host);
    const ost_byte_range extent = ost_strided_extent(&on_host, 0, box->count);
    char *data = malloc(extent.bytes);
    if (!data)
        return ost_fail_memory(error);
    if (is_write)
        copy_on_host(&on_host, packed, data, true);
    const ost_status status = is_compact
                                  ? copy_planes(box, &on_host, data, is_write, stream, error)
                                  : ost_cuda_download(box->device, data, box->data + extent.first,
                                                      extent.bytes, stream, error);
    if (status == OST_OK && !is_write)
        copy_on_host(&on_host, packed, data, false);
    free(data);
    return status;
}

ost_status ost_packed_copy(const ost_tensor *tensor, ost_packed packed, bool is_write, void *stream,
                           ost_error *error)
{
    const ost_byte_range extent = ost_strided_extent(tensor, packed.start, packed.stop);
    char *memory = tensor->data + extent.first;
    if (tensor->device == OST_CPU) {
        copy_on_host(tensor, packed, memory, is_write);
        return OST_OK;
    }
    if (tensor->contiguous)
        return copy_bytes(tensor->device, memory, packed.data, extent.bytes, is_write, stream,
                          error);
    ost_tensor box;
    for (size_t at = packed.start; at < packed.stop; at += box.count) {
        ost_strided_box(tensor, at, packed.stop, &box);
        char *data = packed.data + (at - packed.start) * tensor->dtype.size;
        OST_TRY(copy_box(&box, (ost_packed){0, box.count, data}, is_write, stream, error));
    }
    return OST_OK;
}

bool ost_packs_on_device(const ost_tensor *tensor)
{
    for (int32_t k = 0; !tensor->contiguous && k < tensor->ndim; k++)
        if (tensor->steps[k] < 0)
            return false;
    return !ost_strided_may_alias(tensor);
}

static ost_status queue_box(const ost_tensor *box, char *packed, bool is_write, void *stream,
                            ost_error *error)
{
    int64_t steps[OST_MAX_DIMS], step = box->dtype.size;
    for (int32_t k = box->ndim - 1; k >= 0; step *= box->dims[k--])
        steps[k] = step;
    const ost_planes planes = ost_strided_planes(box, steps);
    for (size_t number = 0; number < planes.count; number++) {
        const ost_distance at = ost_planes_offset(&planes, number);
        const ost_cuda_pitched strided = {box->data + at.strided, planes.pitch.strided};
        const ost_cuda_pitched compact = {packed + at.compact, planes.pitch.compact};
        OST_TRY(ost_cuda_queue_rows(box->device, is_write ? strided : compact,
                                    is_write ? compact : strided, planes.width, planes.height,
                                    stream, error));
    }
    return OST_OK;
}

ost_status ost_packed_queue(const ost_tensor *tensor, ost_packed packed, bool is_write,
                            void *stream, ost_error *error)
{
    if (tensor->contiguous) {
        const ost_byte_range extent = ost_strided_extent(tensor, packed.start, packed.stop);
        const ost_cuda_pitched own = {tensor->data + extent.first, 0}, other = {packed.data, 0};
        return ost_cuda_queue_rows(tensor->device, is_write ? own : other, is_write ? other : own,
                                   extent.bytes, 1, stream, error);
    }
    ost_tensor box;
    for (size_t at = packed.start; at < packed.stop; at += box.count) {
        ost_strided_box(tensor, at, packed.stop, &box);
        char *data = packed.data + (at - packed.start) * tensor->dtype.size;
        OST_TRY(queue_box(&box, data, is_write, stream, error));
    }
    return OST_OK;
}

/* A copy packs, converts and unpacks, and leaves out each step that it does not need. */
#include "checkpoint/reshard/copy.h"

#include "checkpoint/packing.h"
#include "device/convert_kernel.h"

/* The elements' own memory, if they lie packed on that device; or NULL. */
static char *packed_at(const ost_elements *elements, size_t done, int32_t device)
{
    const ost_tensor *tensor = &elements->tensor;
    return tensor->contiguous && tensor->device == device
               ? tensor->data + (elements->start + done) * tensor->dtype.size
               : NULL;
}

static ost_status pack_or_unpack(const ost_elements *elements, ost_packed packed, int32_t device,
                                 bool is_write, ost_error *error)
{
    packed.start += elements->start;
    packed.stop += elements->start;
    return (device == OST_CPU ? ost_packed_copy : ost_packed_queue)(
        &elements->tensor, packed, is_write, elements->stream, error);
}

static ost_status copy_chunk(const ost_elements *to, const ost_elements *from, size_t done,
                             size_t count, const ost_copy_buffer *buffer, ost_error *error)
{
    const int32_t device = buffer->device;
    const bool converts = !ost_dtype_equal(to->tensor.dtype, from->tensor.dtype);
    char *output = packed_at(to, done, device), *data = packed_at(from, done, device);
    if (!data) {
        data = output && !converts ? output : buffer->data;
        OST_TRY(pack_or_unpack(from, (ost_packed){done, done + count, data}, device, false, error));
    }
    if (converts) {
        const ost_conversion conversion = {output ? output : buffer->data + buffer->half_bytes,
                                           data, count, to->tensor.dtype.type,
                                           from->tensor.dtype.type};
        if (device == OST_CPU)
            ost_convert_all(&conversion, 1, 1);
        else
            OST_TRY(ost_cuda_convert_all(device, &conversion, 1, 1, to->stream, error));
        data = conversion.to;
    }
    if (data == output)
        return OST_OK;
    return pack_or_unpack(to, (ost_packed){done, done + count, data}, device, true, error);
}

static bool stays_on(const ost_tensor *tensor, int32_t device)
{
    return device != OST_CPU && tensor->device == device && ost_packs_on_device(tensor);
}

ost_status ost_elements_copy(const ost_elements *to, const ost_elements *from, size_t count,
                             const ost_copy_buffers *buffers, ost_error *error)
{
    const int32_t device = buffers->on_device.device;
    const ost_copy_buffer *buffer = stays_on(&to->tensor, device) && stays_on(&from->tensor, device)
                                        ? &buffers->on_device
                                        : &buffers->on_host;
    const size_t to_size = to->tensor.dtype.size, from_size = from->tensor.dtype.size;
    const size_t most = buffer->half_bytes / (to_size > from_size ? to_size : from_size);
    for (size_t done = 0; done < count; done += most)
        OST_TRY(
            copy_chunk(to, from, done, count - done < most ? count - done : most, buffer, error));
    return OST_OK;
}

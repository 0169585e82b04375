/* The kernel that does the conversions of op/convert.h on a device. */
#ifndef OST_DEVICE_CONVERT_KERNEL_H
#define OST_DEVICE_CONVERT_KERNEL_H

#include "base/error.h"
#include "op/convert.h"

/* CUDA C++ that includes no header. */
extern const char ost_convert_kernel_source[];

/* Loads NVRTC, and prepares the kernel as ost_cuda_prepare_kernel does. `bundled` is the path of an
 * NVRTC among Python's packages, or empty. */
OST_CHECKED ost_status ost_cuda_prepare_conversions(int32_t device, const char *bundled,
                                                    ost_error *error);

/* Queues what ost_convert_all does, in as few launches as possible, on a prepared device. Any
 * thread may call, in a capture too. `conversions` need not outlive the call. A conversion in place
 * is between types of one size. */
OST_CHECKED ost_status ost_cuda_convert_all(int32_t device, const ost_conversion *conversions,
                                            size_t count, int32_t divisor, void *stream,
                                            ost_error *error);

#endif

/* The kernel that does moves on a device. */
#ifndef OST_DEVICE_CONVERT_KERNEL_H
#define OST_DEVICE_CONVERT_KERNEL_H

#include "device/driver.h"
#include "op/convert.h"

#define OST_CONVERT_KERNEL_NAME "orthostrat_move"

/* CUDA C++ that includes no header. */
extern const char ost_convert_kernel_source[];

/* Queues as few launches as hold the moves. Needs the context that `kernel` was loaded in. */
OST_CHECKED ost_status ost_convert_kernel_launch(CUfunction kernel,
                                                 const ost_conversion *conversions, size_t count,
                                                 int32_t divisor, CUstream stream,
                                                 ost_error *error);

#endif

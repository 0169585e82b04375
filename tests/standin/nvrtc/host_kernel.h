/* Between the stand-in driver and a CUDA C++ kernel that the stand-in NVRTC made host code of.
 *
 * An image is the text of HOST_IMAGE_FORMAT. Its library has a host_kernel for each kernel, under
 * the kernel's name after HOST_KERNEL_PREFIX. */
#ifndef STANDIN_HOST_KERNEL_H
#define STANDIN_HOST_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HOST_IMAGE_MARK "stand-in image "
/* A target such as sm_90, and the library's path. */
#define HOST_IMAGE_FORMAT HOST_IMAGE_MARK "%s %s"
#define HOST_KERNEL_PREFIX "standin_kernel_"

enum { HOST_REACHES = 4 /* the most allocations that a block loads from, or stores to */ };

/* From the lowest address that a block loads, or stores, in one allocation to the highest. */
typedef struct {
    uintptr_t allocation, begin, end;
    char *bytes; /* the host memory behind `begin` */
} host_reach;

typedef struct {
    host_reach reach[2][HOST_REACHES]; /* of loads, then of stores */
    uintptr_t (*allocation_of)(uintptr_t address);
    bool misaligned;
} host_block;

typedef struct {
    size_t parameter_bytes; /* it has one parameter */
    unsigned most_threads;
    /* Runs a block's threads, one after another. A dry run fills in `block` but for `bytes`. Its
     * stores are dropped, and each load gives other bits than the one before, so that it sees what
     * a kernel does only where two inputs differ. */
    void (*run)(const void *parameter, unsigned index, unsigned threads, host_block *block,
                bool dry_run);
} host_kernel;

#endif

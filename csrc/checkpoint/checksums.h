/* The checksums of a checkpoint: a little-endian CRC-32C for each block of a part. */
#ifndef OST_CHECKPOINT_CHECKSUMS_H
#define OST_CHECKPOINT_CHECKSUMS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Part of the stored format. A page, so that checking costs no read that the kernel would not make.
 */
enum { OST_CHECKSUM_BLOCK = 4096 };

static inline size_t ost_checksum_count(size_t bytes)
{
    return bytes / OST_CHECKSUM_BLOCK + (bytes % OST_CHECKSUM_BLOCK != 0);
}

/* Fills ost_checksum_count(bytes) sums; the last block may be short. `portable` leaves the
 * processor's CRC instructions unused, for the same result. Any thread may call. */
void ost_checksums(const char *data, size_t bytes, bool portable, uint32_t *sums);

/* A part's fingerprint is a hash of its checksums, which is compared but never stored. It starts as
 * 0, and these extend it by the next checksums, or by the next blocks of data. */
uint64_t ost_fingerprint_sums(uint64_t fingerprint, const uint32_t *sums, size_t count);
uint64_t ost_fingerprint_data(uint64_t fingerprint, const char *data, size_t bytes);

#endif

/* CRC-32C, by the processor's instruction where it has one, and else by tables. */
#include "checkpoint/checksums.h"

#include <pthread.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "safetensors files are little-endian");

static uint32_t tables[8][256];

static void fill_tables(void)
{
    const uint32_t reflected_polynomial = 0x82F63B78;
    for (size_t zeros = 0; zeros < 8; zeros++) {
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint32_t crc = zeros ? tables[zeros - 1][byte] : byte;
            for (int bit = 0; bit < 8; bit++)
                crc = crc >> 1U ^ (crc & 1U ? reflected_polynomial : 0);
            tables[zeros][byte] = crc;
        }
    }
}

static uint64_t word_at(const char *data)
{
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word;
}

static uint32_t sum_by_table(const char *data, size_t bytes)
{
    uint32_t crc = UINT32_MAX;
    size_t at = 0;
    for (; at + 8 <= bytes; at += 8) {
        const uint64_t word = word_at(data + at) ^ crc;
        crc = 0;
        for (size_t i = 0; i < 8; i++)
            crc ^= tables[7 - i][word >> 8 * i & 0xFFU];
    }
    for (; at < bytes; at++)
        crc = crc >> 8U ^ tables[0][(crc ^ (uint8_t)data[at]) & 0xFFU];
    return ~crc;
}

#ifdef __x86_64__
#include <nmmintrin.h>
#define WITH_CRC __attribute__((target("sse4.2")))
#define HAS_CRC __builtin_cpu_supports("sse4.2")
#define ADD_WORD(crc, word) _mm_crc32_u64(crc, word)
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define WITH_CRC
#define HAS_CRC true
#define ADD_WORD(crc, word) __crc32cd((uint32_t)(crc), word)
#endif

#ifdef HAS_CRC
/* The instruction takes three cycles but can start in each, so blocks go side by side. */
WITH_CRC static inline void sum_side_by_side(const char *data, size_t blocks, uint32_t *sums)
{
    uint64_t crcs[4] = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};
    for (size_t at = 0; at < OST_CHECKSUM_BLOCK; at += 8)
        for (size_t i = 0; i < blocks; i++)
            crcs[i] = ADD_WORD(crcs[i], word_at(data + i * OST_CHECKSUM_BLOCK + at));
    for (size_t i = 0; i < blocks; i++)
        sums[i] = ~(uint32_t)crcs[i];
}

WITH_CRC static void sum_whole_blocks(const char *data, size_t blocks, uint32_t *sums)
{
    size_t done = 0;
    for (; done + 4 <= blocks; done += 4)
        sum_side_by_side(data + done * OST_CHECKSUM_BLOCK, 4, sums + done);
    for (; done < blocks; done++)
        sum_side_by_side(data + done * OST_CHECKSUM_BLOCK, 1, sums + done);
}
#endif

void ost_checksums(const char *data, size_t bytes, bool portable, uint32_t *sums)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
    size_t done = 0;
#ifdef HAS_CRC
    if (!portable && HAS_CRC) {
        done = bytes / OST_CHECKSUM_BLOCK;
        sum_whole_blocks(data, done, sums);
    }
#else
    (void)portable;
#endif
    for (; done < ost_checksum_count(bytes); done++) {
        const size_t left = bytes - done * OST_CHECKSUM_BLOCK;
        sums[done] = sum_by_table(data + done * OST_CHECKSUM_BLOCK,
                                  left < OST_CHECKSUM_BLOCK ? left : OST_CHECKSUM_BLOCK);
    }
}

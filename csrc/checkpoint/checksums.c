/* CRC-32C, by the processor's instruction where it has one, and else by tables. */
#include "checkpoint/checksums.h"

#include <pthread.h>
#include <string.h>

#include "base/hash.h"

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

static size_t block_length(size_t bytes_left)
{
    return bytes_left < OST_CHECKSUM_BLOCK ? bytes_left : OST_CHECKSUM_BLOCK;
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
#define ADD_BYTE(crc, byte) _mm_crc32_u8((uint32_t)(crc), byte)
#elif defined(__aarch64__)
/* The instructions are optional in ARMv8.0, for which wheels are built. */
#include <sys/auxv.h>
#ifdef __clang__
#define WITH_CRC __attribute__((target("crc")))
#define ADD_WORD(crc, word) __builtin_arm_crc32cd((uint32_t)(crc), word)
#define ADD_BYTE(crc, byte) __builtin_arm_crc32cb((uint32_t)(crc), byte)
#else
#include <arm_acle.h>
#define WITH_CRC __attribute__((target("+crc")))
#define ADD_WORD(crc, word) __crc32cd((uint32_t)(crc), word)
#define ADD_BYTE(crc, byte) __crc32cb((uint32_t)(crc), byte)
#endif
#define HAS_CRC ((getauxval(AT_HWCAP) & HWCAP_CRC32) != 0)
#endif

#ifdef HAS_CRC
/* The instruction takes three cycles but can start in each, so blocks go side by side. The
 * processor's own prefetching stops at the end of each page. */
WITH_CRC static void sum_four_blocks(const char *data, uint32_t *sums)
{
    uint64_t crcs[4] = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};
    for (size_t line = 0; line < OST_CHECKSUM_BLOCK; line += 64) {
        for (size_t i = 4; i < 8; i++)
            __builtin_prefetch(data + i * OST_CHECKSUM_BLOCK + line);
        for (size_t at = line; at < line + 64; at += 8)
            for (size_t i = 0; i < 4; i++)
                crcs[i] = ADD_WORD(crcs[i], word_at(data + i * OST_CHECKSUM_BLOCK + at));
    }
    for (size_t i = 0; i < 4; i++)
        sums[i] = ~(uint32_t)crcs[i];
}

WITH_CRC static uint32_t sum_block(const char *data, size_t bytes)
{
    uint64_t crc = UINT32_MAX;
    size_t at = 0;
    for (; at + 8 <= bytes; at += 8)
        crc = ADD_WORD(crc, word_at(data + at));
    for (; at < bytes; at++)
        crc = ADD_BYTE(crc, (uint8_t)data[at]);
    return ~(uint32_t)crc;
}

WITH_CRC static void sum_by_instruction(const char *data, size_t bytes, uint32_t *sums)
{
    size_t at = 0;
    for (; at + 4 * (size_t)OST_CHECKSUM_BLOCK <= bytes; at += 4 * (size_t)OST_CHECKSUM_BLOCK)
        sum_four_blocks(data + at, sums + at / OST_CHECKSUM_BLOCK);
    for (; at < bytes; at += OST_CHECKSUM_BLOCK)
        sums[at / OST_CHECKSUM_BLOCK] = sum_block(data + at, block_length(bytes - at));
}
#endif

void ost_checksums(const char *data, size_t bytes, bool portable, uint32_t *sums)
{
#ifdef HAS_CRC
    if (!portable && HAS_CRC) {
        sum_by_instruction(data, bytes, sums);
        return;
    }
#else
    (void)portable;
#endif
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
    for (size_t at = 0; at < bytes; at += OST_CHECKSUM_BLOCK)
        sums[at / OST_CHECKSUM_BLOCK] = sum_by_table(data + at, block_length(bytes - at));
}

uint64_t ost_fingerprint_sums(uint64_t fingerprint, const uint32_t *sums, size_t count)
{
    for (size_t i = 0; i < count; i++)
        fingerprint = ost_hash_mix(fingerprint ^ sums[i]);
    return fingerprint;
}

uint64_t ost_fingerprint_data(uint64_t fingerprint, const char *data, size_t bytes)
{
    uint32_t sums[64] = {0};
    const size_t step = sizeof sums / sizeof *sums * OST_CHECKSUM_BLOCK;
    for (size_t at = 0; at < bytes; at += step) {
        const size_t length = bytes - at < step ? bytes - at : step;
        ost_checksums(data + at, length, false, sums);
        fingerprint = ost_fingerprint_sums(fingerprint, sums, ost_checksum_count(length));
    }
    return fingerprint;
}

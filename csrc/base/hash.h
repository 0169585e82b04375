/* Stable 64-bit hashing. Seeds and group ids are built on it, so its values never change. */
#ifndef OST_BASE_HASH_H
#define OST_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

/* A bijection that spreads every input bit over the result (the SplitMix64 step). */
static inline uint64_t ost_hash_mix(uint64_t value)
{
    value += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ (value >> 30U)) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ (value >> 27U)) * UINT64_C(0x94d049bb133111eb);
    return value ^ (value >> 31U);
}

/* Extends `hash` by one value. Order matters. */
static inline uint64_t ost_hash_add(uint64_t hash, uint64_t value)
{
    return ost_hash_mix(ost_hash_mix(hash) ^ value);
}

static inline uint64_t ost_hash_bytes(const char *bytes, size_t length)
{
    uint64_t hash = ost_hash_mix(length);
    for (size_t i = 0; i < length; i++)
        hash = ost_hash_mix(hash ^ (unsigned char)bytes[i]);
    return hash;
}

#endif

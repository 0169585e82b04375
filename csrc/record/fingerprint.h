/* Fingerprints of the strategies that a rank has built. They are kept in its record, where
 * node-local peers read them, so that building a strategy sends nothing. */
#ifndef OST_RECORD_FINGERPRINT_H
#define OST_RECORD_FINGERPRINT_H

#include "layout/layout.h"
#include "record/record.h"

/* What a request carries as its `strategy`. It is never 0. */
uint64_t ost_fingerprint_hash(const ost_layout *layout);

/* Adds a strategy to the rank's record. One thread at a time may call it. */
void ost_fingerprint_record(ost_record *record, int32_t rank, const ost_layout *layout,
                            uint64_t hash);

/* How many fingerprints the record holds. */
int32_t ost_fingerprint_count(const ost_record *record);
/* NULL if the record holds none with that hash. */
const ost_fingerprint *ost_fingerprint_find(const ost_record *record, uint64_t hash);

/* Appends a rank's coordinates, "pp=1, tp=0", in the strategy that was added to `record` last.
 * False if that strategy does not give them. */
bool ost_fingerprint_describe_rank(const ost_record *record, int32_t rank, char *text,
                                   size_t capacity);

#endif

#include "bootstrap/epochs.h"

#include <stdlib.h>

const ost_epoch *ost_epochs_find(const ost_epochs *epochs, uint64_t group)
{
    const ost_epoch *entry = epochs->buckets[group % OST_LENGTH(epochs->buckets)];
    while (entry && entry->group != group)
        entry = entry->next;
    return entry;
}

bool ost_epochs_record(ost_epochs *epochs, uint64_t group, uint64_t epoch, bool failed,
                       const ost_report *report)
{
    ost_epoch *entry = (ost_epoch *)ost_epochs_find(epochs, group);
    if (!entry) {
        ost_epoch **bucket = &epochs->buckets[group % OST_LENGTH(epochs->buckets)];
        if (!(entry = calloc(1, sizeof *entry)))
            return false;
        *entry = (ost_epoch){.next = *bucket, .group = group};
        *bucket = entry;
    }
    if (failed && epoch > entry->last_failed)
        entry->last_failed = epoch;
    if (epoch <= entry->epoch)
        return true;
    entry->epoch = epoch;
    free(entry->report);
    if ((entry->report = report ? malloc(sizeof *report) : NULL))
        *entry->report = *report;
    return !report || entry->report;
}

void ost_epochs_free(ost_epochs *epochs)
{
    for (size_t i = 0; i < OST_LENGTH(epochs->buckets); i++) {
        for (ost_epoch *entry = epochs->buckets[i], *next; entry; entry = next) {
            next = entry->next;
            free(entry->report);
            free(entry);
        }
    }
}

#include "bootstrap/epochs.h"

#include <stdlib.h>

const ost_epoch *ost_epochs_find(const ost_epochs *endings, uint64_t group)
{
    const ost_epoch *ending = endings->buckets[group % OST_LENGTH(endings->buckets)];
    while (ending && ending->group != group)
        ending = ending->next;
    return ending;
}

bool ost_epochs_record(ost_epochs *endings, uint64_t group, uint64_t count, bool failed,
                       const ost_report *report)
{
    ost_epoch *ending = (ost_epoch *)ost_epochs_find(endings, group);
    if (!ending) {
        ost_epoch **bucket = &endings->buckets[group % OST_LENGTH(endings->buckets)];
        if (!(ending = calloc(1, sizeof *ending)))
            return false;
        *ending = (ost_epoch){.next = *bucket, .group = group};
        *bucket = ending;
    }
    if (failed && count > ending->last_failed)
        ending->last_failed = count;
    if (count <= ending->count)
        return true;
    ending->count = count;
    free(ending->report);
    if ((ending->report = report ? malloc(sizeof *report) : NULL))
        *ending->report = *report;
    return !report || ending->report;
}

void ost_epochs_free(ost_epochs *endings)
{
    for (size_t i = 0; i < OST_LENGTH(endings->buckets); i++) {
        for (ost_epoch *ending = endings->buckets[i], *next; ending; ending = next) {
            next = ending->next;
            free(ending->report);
            free(ending);
        }
    }
}

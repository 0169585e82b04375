/* A record as a file of JSON lines, as docs/flight-records.md describes it. */
#ifndef OST_RECORD_RECORD_FILE_H
#define OST_RECORD_RECORD_FILE_H

#include <limits.h>

#include "record/record.h"

/* Replaces the file of any rank on this host in one step, and gives its path. False, with errno
 * set, if that fails. Any thread may call. */
bool ost_record_write(const ost_record *record, const char *folder, const char *occasion,
                      char path[PATH_MAX]);

#endif

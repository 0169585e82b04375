/* Writes flight records to files: on a failure, at a signal, and at the end of the job. */
#ifndef OST_COMM_RECORDER_H
#define OST_COMM_RECORDER_H

#include "comm/job.h"

/* For one joined job at a time. It starts a thread, and takes over SIGUSR2 and SIGTERM if nobody
 * handles or ignores them. SIGTERM still ends the process. */
OST_CHECKED ost_status ost_recorder_start(ost_job *job, const char *folder, ost_error *error);

/* These do nothing unless the recorder was started for that job, in this very process. */

/* Any lock may be held: the files are written by the recorder's thread. */
void ost_recorder_note_failure(const ost_job *job);
/* Writes the files once more, and gives the signals back. */
void ost_recorder_stop(const ost_job *job);

/* Returns once all failures that were noted are on file. After a SIGTERM it ends the process. */
void ost_recorder_flush(void);

#endif

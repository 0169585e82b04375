/* Starts and stops jobs, and acquires and closes their communicators. */
#ifndef OST_COMM_LIFECYCLE_H
#define OST_COMM_LIFECYCLE_H

#include "comm/comm.h"

/* No peer learns of the job yet. The caller gets one reference. */
OST_CHECKED ost_status ost_job_start(ost_job **started, const ost_job_settings *settings,
                                     ost_error *error);

/* Claims this rank's place among its peers, and waits for none of them. It comes before the first
 * communicator, and is not thread-safe. If it opens an OOB channel, the caller provides the OOB
 * thread. */
OST_CHECKED ost_status ost_job_join(ost_job *job, const ost_bootstrap_params *params,
                                    ost_error *error);

/* Refuses new operations, lets pending ones go on while they keep finishing, and then ends every
 * communicator. It takes a bounded time whatever the peers do. Stop each job once only; those that
 * are stopped together share that time. */
void ost_jobs_stop(ost_job *const *jobs, size_t count, ost_waiter *waiter);

/* A reference to the working communicator with that id, which is made if there is none or the
 * last one has failed. Nothing is sent. */
OST_CHECKED ost_status ost_comm_acquire(ost_job *job, uint64_t id, const ost_ranks *members,
                                        ost_comm **acquired, ost_error *error);
/* Waits for this rank's pending operations, though for no peer's close, and ends the communicator.
 * False if the waiter was interrupted first. */
bool ost_comm_close(ost_comm *comm, ost_waiter *waiter);

/* Fails, on the other members too, every working communicator of the job that this rank is in. */
void ost_comms_fail(ost_job *job, const ost_error *cause);
/* Ends all of a job's communicators at once. Their pending operations fail. */
void ost_comms_close(ost_job *job);

#endif

/* This process's job, and the separate job that each group from nccl.join has. */
#ifndef OST_PYTHON_JOB_JOB_H
#define OST_PYTHON_JOB_JOB_H

#include "python/module.h"

#include "comm/job.h"

/* The running job, started from the environment if there is none. Borrowed until Python code runs.
 */
ost_job *ost_py_job(void);

/* The running job, after this process has claimed its rank in it. Groups need that. */
ost_job *ost_py_job_bootstrapped(void);

/* This process's rank and the job's size. It starts the job if there is none. */
int ost_py_job_rank_and_size(int32_t *rank, int32_t *world_size);

/* Starts the job of a joined group, and keeps it until ost_py_joined_job_stop or shutdown(). The
 * caller gets a reference too. */
ost_job *ost_py_joined_job_start(ost_job_settings settings);
/* Ends such a job, unless it has ended. An exception may be pending, and stays so. */
int ost_py_joined_job_stop(ost_job *job);

/* Stops the running job, if there is one, and with `with_joined` those of the joined groups too. */
int ost_py_jobs_stop(bool with_joined);

/* A function to call with a line about each operation, or NULL. */
extern PyObject *ost_py_job_log;

/* Reads a positive number of seconds as nanoseconds. */
int ost_py_read_timeout(PyObject *seconds, int64_t *timeout);

/* The running job and those of joined groups. The caller releases each, and frees the array with
 * PyMem_Free. */
ost_job **ost_py_jobs_retain(size_t *count);

#endif

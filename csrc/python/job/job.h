/* This process's job, as the other types see it. */
#ifndef OST_PYTHON_JOB_JOB_H
#define OST_PYTHON_JOB_JOB_H

#include "python/module.h"

#include "comm/job.h"

/* The running job, started from the environment if there is none. Borrowed until Python code runs.
 */
ost_job *ost_py_job(void);

/* The same, with this process's rank claimed in it, as a group needs. */
ost_job *ost_py_job_joined(void);

/* This process's rank and the job's size, starting the job likewise. */
int ost_py_job_place(int32_t *rank, int32_t *world_size);

/* Starts a job beside the process's own, and keeps it until ost_py_job_stop_aside or shutdown().
 * The caller gets a reference too. */
ost_job *ost_py_job_start_aside(ost_job_settings settings);
/* Ends such a job, unless it has ended. An exception may be pending, and stays so. */
int ost_py_job_stop_aside(ost_job *job);

/* Stops the running job, if there is one, and with `with_joined` those of the joined groups too. */
int ost_py_jobs_stop(bool with_joined);

/* A function to call with a line about each operation, or NULL. */
extern PyObject *ost_py_job_log;

/* Reads a positive number of seconds as nanoseconds. */
int ost_py_read_timeout(PyObject *seconds, int64_t *timeout);

/* The running job and those beside it. The caller releases each, and frees the array with
 * PyMem_Free. */
ost_job **ost_py_jobs_retain(size_t *count);

#endif

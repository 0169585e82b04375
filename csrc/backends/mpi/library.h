/* The MPI that the process has loaded and started, behind one interface for every ABI. */
#ifndef OST_BACKENDS_MPI_LIBRARY_H
#define OST_BACKENDS_MPI_LIBRARY_H

#include "messaging/inflight.h"

/* Wide enough for a handle of any ABI. */
typedef uintptr_t ost_mpi_handle;

/* The values that differ between MPI libraries. */
typedef struct {
    size_t handle_bytes;
    ost_mpi_handle world; /* the job's own copy, in which ranks are global ranks */
    ost_mpi_handle errors_return, byte;
    ost_mpi_handle types[OST_TYPE_COUNT]; /* 0 for those that we reduce ourselves */
    ost_mpi_handle redops[OST_REDOP_COUNT];
    void *in_place;
    int error_truncate, highest_tag;
} ost_mpi_constants;

/* Our calls to MPI, for one ABI. Unless a comment says otherwise, each returns MPI's error code,
 * which is 0 for success. */
typedef struct {
    /* Returns what ost_symbols_resolve does. It keeps `constants`, which the others read. */
    const char *(*resolve)(void *library, const ost_mpi_constants *constants);
    /* Blocks until all of `ranks` call it with that tag. */
    int (*create)(ost_mpi_handle world, const int *ranks, int size, int tag, ost_mpi_handle *comm);
    /* Every member must call it, sooner or later. */
    int (*destroy)(ost_mpi_handle comm);
    /* A blocking send or receive. */
    int (*transfer)(ost_mpi_handle comm, bool sends, void *data, int bytes, int peer, int tag);
    int (*start)(const ost_msg_call *call, ost_mpi_handle comm, ost_mpi_handle *request);
    /* `received`, which may be NULL, gets the bytes of a finished receive. */
    int (*test)(ost_mpi_handle request, bool *finished, int *received);
    int (*cancel)(ost_mpi_handle request);
    /* Whether such a message has arrived. It also lets MPI make progress on all of the process's
     * requests. */
    int (*probe)(ost_mpi_handle comm, int peer, int tag, bool *found);
    /* Returns the code's class. */
    int (*describe)(int code, char text[OST_MESSAGE_BYTES]);
} ost_mpi_binding;

extern const ost_mpi_binding ost_mpi_with_int_handles, ost_mpi_with_pointer_handles;

/* Set by ost_mpi_bind. */
extern ost_mpi_constants ost_mpi_constant;
extern const ost_mpi_binding *ost_mpi;

/* Finds MPI's functions. `path` is a loaded library that depends on MPI's. Call it before the job
 * has any group. */
OST_CHECKED ost_status ost_mpi_bind(const char *path, const ost_mpi_constants *constants,
                                    ost_error *error);

/* Has this process, but no child that it forks, finalise MPI at exit. `path` is as above. */
OST_CHECKED ost_status ost_mpi_finalise_at_exit(const char *path, ost_error *error);

/* Turns MPI's error code into a status and a message. */
OST_CHECKED ost_status ost_mpi_check(int code, const char *action, ost_error *error);

#endif

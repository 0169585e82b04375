/* The part of MPI that we call. A test compiles it against the real mpi.h of MPICH and of Open MPI.
 *
 * The file that expands OST_MPI_FUNCTIONS defines MPI's types. */
// clang-format off
#define OST_MPI_FUNCTIONS(X)                                                                       \
    X(int, MPI_Error_string, (int, char *, int *))                                                 \
    X(int, MPI_Error_class, (int, int *))                                                          \
    X(int, MPI_Comm_group, (MPI_Comm, MPI_Group *))                                                \
    X(int, MPI_Group_incl, (MPI_Group, int, const int *, MPI_Group *))                             \
    X(int, MPI_Group_free, (MPI_Group *))                                                          \
    X(int, MPI_Comm_create_group, (MPI_Comm, MPI_Group, int, MPI_Comm *))                          \
    X(int, MPI_Comm_free, (MPI_Comm *))                                                            \
    X(int, MPI_Comm_set_errhandler, (MPI_Comm, MPI_Errhandler))                                    \
    X(int, MPI_Isend, (const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *))        \
    X(int, MPI_Irecv, (void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *))              \
    X(int, MPI_Ibarrier, (MPI_Comm, MPI_Request *))                                                \
    X(int, MPI_Ibcast, (void *, int, MPI_Datatype, int, MPI_Comm, MPI_Request *))                  \
    X(int, MPI_Iallgather,                                                                         \
      (const void *, int, MPI_Datatype, void *, int, MPI_Datatype, MPI_Comm, MPI_Request *))       \
    X(int, MPI_Iallreduce,                                                                         \
      (const void *, void *, int, MPI_Datatype, MPI_Op, MPI_Comm, MPI_Request *))                  \
    X(int, MPI_Send, (const void *, int, MPI_Datatype, int, int, MPI_Comm))                        \
    X(int, MPI_Recv, (void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Status *))                \
    X(int, MPI_Iprobe, (int, int, MPI_Comm, int *, MPI_Status *))                                  \
    X(int, MPI_Test, (MPI_Request *, int *, MPI_Status *))                                         \
    X(int, MPI_Get_count, (const MPI_Status *, MPI_Datatype, int *))                               \
    X(int, MPI_Cancel, (MPI_Request *))

/* These take no handles, so they are the same in every ABI. */
#define OST_MPI_FINALIZE_FUNCTIONS(X) X(int, MPI_Finalized, (int *)) X(int, MPI_Finalize, (void))
// clang-format on

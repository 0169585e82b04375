/* The body of an ost_mpi_binding, compiled once for each kind of MPI handle. Define HANDLE and
 * BINDING, and include this file once. */
#include "backends/mpi/library.h"
#include "base/symbols.h"

typedef HANDLE MPI_Comm, MPI_Group, MPI_Datatype, MPI_Op, MPI_Request, MPI_Errhandler;
/* At least as large as any ABI's. */
typedef struct {
    int64_t opaque[8];
} MPI_Status;

#include "backends/mpi/mpi_api.h"

typedef struct {
    OST_MPI_FUNCTIONS(OST_SYMBOL_FIELD)
} api_type;

static api_type api;
static const ost_mpi_constants *constant;

static const char *resolve(void *library, const ost_mpi_constants *constants)
{
    static const ost_symbol SYMBOLS[] = {OST_MPI_FUNCTIONS(OST_SYMBOL_ROW)};
    constant = constants;
    return ost_symbols_resolve(library, SYMBOLS, OST_LENGTH(SYMBOLS), &api);
}

static int create(ost_mpi_handle world, const int *ranks, int size, int tag, ost_mpi_handle *comm)
{
    MPI_Group everyone, members;
    MPI_Comm made = 0;
    int code = api.MPI_Comm_group((HANDLE)world, &everyone);
    if (code != 0)
        return code;
    code = api.MPI_Group_incl(everyone, size, ranks, &members);
    api.MPI_Group_free(&everyone);
    if (code != 0)
        return code;
    code = api.MPI_Comm_create_group((HANDLE)world, members, tag, &made);
    api.MPI_Group_free(&members);
    *comm = (ost_mpi_handle)made;
    return code ? code : api.MPI_Comm_set_errhandler(made, (HANDLE)constant->errors_return);
}

static int destroy(ost_mpi_handle comm)
{
    return api.MPI_Comm_free(&(MPI_Comm){(HANDLE)comm});
}

static int transfer(ost_mpi_handle comm, bool sends, void *data, int bytes, int peer, int tag)
{
    MPI_Datatype byte = (HANDLE)constant->byte;
    MPI_Status status;
    return sends ? api.MPI_Send(data, bytes, byte, peer, tag, (HANDLE)comm)
                 : api.MPI_Recv(data, bytes, byte, peer, tag, (HANDLE)comm, &status);
}

static int start_call(const ost_msg_call *call, MPI_Comm comm, MPI_Request *request)
{
    MPI_Datatype byte = (HANDLE)constant->byte;
    const void *input = call->input ? call->input : constant->in_place;
    switch (call->kind) {
    case OST_MSG_SEND:
        return api.MPI_Isend(call->input, call->count, byte, call->peer, call->tag, comm, request);
    case OST_MSG_RECV:
        return api.MPI_Irecv(call->output, call->count, byte, call->peer, call->tag, comm, request);
    case OST_MSG_BARRIER:
        return api.MPI_Ibarrier(comm, request);
    case OST_MSG_BROADCAST:
        return api.MPI_Ibcast(call->output, call->count, byte, call->peer, comm, request);
    case OST_MSG_ALL_GATHER:
        return api.MPI_Iallgather(input, call->count, byte, call->output, call->count, byte, comm,
                                  request);
    default:
        return api.MPI_Iallreduce(input, call->output, call->count,
                                  (HANDLE)constant->types[call->type],
                                  (HANDLE)constant->redops[call->redop], comm, request);
    }
}

static int start(const ost_msg_call *call, ost_mpi_handle comm, ost_mpi_handle *request)
{
    MPI_Request started = 0;
    const int code = start_call(call, (HANDLE)comm, &started);
    *request = (ost_mpi_handle)started;
    return code;
}

static int test(ost_mpi_handle request, bool *finished, int *received)
{
    MPI_Status status;
    int flag = 0;
    const int code = api.MPI_Test(&(MPI_Request){(HANDLE)request}, &flag, &status);
    *finished = flag;
    return code || !flag || !received
               ? code
               : api.MPI_Get_count(&status, (HANDLE)constant->byte, received);
}

static int cancel(ost_mpi_handle request)
{
    return api.MPI_Cancel(&(MPI_Request){(HANDLE)request});
}

static int probe(ost_mpi_handle comm, int peer, int tag, bool *found)
{
    MPI_Status status;
    int flag = 0;
    const int code = api.MPI_Iprobe(peer, tag, (HANDLE)comm, &flag, &status);
    *found = flag;
    return code;
}

static int describe(int code, char text[OST_MESSAGE_BYTES])
{
    int length = 0, class = 0;
    api.MPI_Error_string(code, text, &length);
    text[length] = '\0';
    api.MPI_Error_class(code, &class);
    return class;
}

const ost_mpi_binding BINDING = {resolve, create, destroy, transfer, start,
                                 test,    cancel, probe,   describe};

/* Finds call sites and stacks. Nothing here runs Python code while it holds a frame, since that
 * could let the frame's thread go on. */
#include "python/sites.h"

#include "python/frames.h"

/* Whose code a frame runs. */
typedef enum {
    FRAMEWORK,        /* or ours, or the interpreter's */
    IN_BACKWARD,      /* a framework's function that waits for autograd */
    STANDARD_LIBRARY, /* every thread that Python starts has such a frame at its root */
    LIBRARY,          /* any other installed package */
    USER,
    USER_TOP_LEVEL, /* of a script or module. Its callers only run or import it */
} owner;

/* The last three only wrap the frameworks' functions. */
static const char *const FRAMEWORKS[] = {"orthostrat",        "torch",     "functorch", "paddle",
                                         "typing_extensions", "decorator", "wrapt"};

/* How many frames beyond the user's line are searched for the user's lines that called it. */
enum { CALLER_FRAMES = 12 };
enum { CACHE_BITS = 12, CACHE_SIZE = 1 << CACHE_BITS, CACHE_LIMIT = CACHE_SIZE / 2 };
enum { PATH_BYTES = 512 };

typedef struct {
    PyObject *code; /* owned, so that no other code object gets its address */
    uintptr_t instruction;
    uint16_t line; /* its id, unless the owner is below LIBRARY */
    uint8_t owner;
} cached_frame;

ost_lines ost_py_lines;

static cached_frame cache[CACHE_SIZE];
static size_t cached_count;
static PyObject *standard_library;       /* its folder, with a final slash */
static const PyThreadState *last_caller; /* it may have ended */

/* Names go into messages, where they must not start a line or control the terminal. A name that is
 * too long keeps its end. */
static void copy_printable(PyObject *name, char *text, size_t capacity)
{
    bool is_printable = true;
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(name); i++)
        is_printable &= Py_UNICODE_ISPRINTABLE(PyUnicode_READ_CHAR(name, i)) != 0;
    PyObject *shown = is_printable ? Py_NewRef(name) : PyUnicode_Type.tp_repr(name);
    Py_ssize_t bytes = 0;
    const char *start = shown ? PyUnicode_AsUTF8AndSize(shown, &bytes) : NULL;
    *text = '\0';
    if (start) {
        const size_t quote = !is_printable;
        const char *end = start + bytes - quote;
        for (start += quote; (size_t)(end - start) >= capacity || (*start & 0xC0) == 0x80;)
            start++;
        ost_text_append(text, capacity, "%.*s", (int)(end - start), start);
    } else {
        PyErr_Clear();
    }
    Py_XDECREF(shown);
}

/* Gives the top-level package, or the module if it is in none. False if the code has neither. */
static bool find_package(PyObject *globals, char *package, size_t capacity)
{
    PyObject *name = PyDict_GetItemString(globals, "__package__");
    if (!name || !PyUnicode_Check(name) || PyUnicode_GET_LENGTH(name) == 0)
        name = PyDict_GetItemString(globals, "__name__");
    if (!name || !PyUnicode_Check(name))
        return false;
    copy_printable(name, package, capacity);
    package[strcspn(package, ".")] = '\0';
    return true;
}

/* Also gives the frame's path and function. */
static owner find_owner(ost_py_frame *frame, char path[PATH_BYTES], char function[PATH_BYTES])
{
    const PyCodeObject *code = (PyCodeObject *)ost_py_frame_code(frame);
    copy_printable(code->co_filename, path, PATH_BYTES);
    copy_printable(code->co_name, function, PATH_BYTES);
    char package[PATH_BYTES] = "";
    /* Such as the code that torch.fx generates. */
    if (!find_package(ost_py_frame_globals(frame), package, sizeof package) && *path == '<')
        return FRAMEWORK;
    for (size_t i = 0; i < OST_LENGTH(FRAMEWORKS); i++)
        if (strcmp(package, FRAMEWORKS[i]) == 0)
            return strstr(function, "backward") ? IN_BACKWARD : FRAMEWORK;
    if (strstr(path, "/site-packages/") || strstr(path, "/dist-packages/"))
        return LIBRARY;
    if (strstr(path, "<frozen ") == path ||
        PyUnicode_Tailmatch(code->co_filename, standard_library, 0, PY_SSIZE_T_MAX, -1) > 0)
        return STANDARD_LIBRARY;
    return strcmp(function, "<module>") == 0 ? USER_TOP_LEVEL : USER;
}

static uint32_t line_of(ost_py_frame *frame)
{
    const int line = ost_py_frame_line(frame);
    return (uint32_t)(line > 0 ? line : ((PyCodeObject *)ost_py_frame_code(frame))->co_firstlineno);
}

/* `place` is the vacant entry at which the search ended. */
__attribute__((noinline)) static const cached_frame *add_frame(ost_py_frame *frame,
                                                               cached_frame *place)
{
    static cached_frame uncached;
    if (cached_count < CACHE_LIMIT) {
        place->code = Py_NewRef(ost_py_frame_code(frame));
        place->instruction = ost_py_frame_instruction(frame);
        cached_count++;
    } else {
        place = &uncached;
    }
    char path[PATH_BYTES], function[PATH_BYTES];
    place->owner =
        (uint8_t)(ost_py_frame_is_complete(frame) ? find_owner(frame, path, function) : FRAMEWORK);
    place->line = place->owner >= LIBRARY ? ost_lines_add(&ost_py_lines, path, line_of(frame)) : 0;
    return place;
}

static inline const cached_frame *look_up(ost_py_frame *frame)
{
    const PyObject *code = ost_py_frame_code(frame);
    const uintptr_t instruction = ost_py_frame_instruction(frame);
    const uint64_t hash = ((uintptr_t)code + instruction) * UINT64_C(0x9e3779b97f4a7c15);
    for (size_t i = hash >> (64 - CACHE_BITS);; i = (i + 1) % CACHE_SIZE) {
        if (cache[i].code == code && cache[i].instruction == instruction)
            return &cache[i];
        if (!cache[i].code)
            return add_frame(frame, &cache[i]);
    }
}

__attribute__((noinline)) static void empty_cache(void)
{
    for (size_t i = 0; i < CACHE_SIZE; i++) {
        cached_count -= cache[i].code != NULL;
        Py_CLEAR(cache[i].code);
    }
}

void ost_py_sites_trim(void)
{
    if (cached_count >= CACHE_LIMIT)
        empty_cache();
}

typedef struct {
    ost_site site;
    unsigned user_lines;
    int frames_left;
} search;

/* Returns whether the search could go on in another thread: the frames ran out, and Python did not
 * start this thread. */
static inline bool search_frames(search *found, PyThreadState *thread)
{
    bool has_pythons_root = false;
    uint16_t previous = 0;
    for (ost_py_frame *frame = ost_py_frame_innermost(thread); frame;
         frame = ost_py_frame_caller(frame)) {
        const cached_frame *seen = look_up(frame);
        if (seen->owner >= USER) {
            /* A comprehension has a frame of its own, before Python 3.12. */
            if (seen->line != previous)
                found->site |= (ost_site)seen->line << (found->user_lines++ * OST_LINE_ID_BITS);
            previous = seen->line;
            last_caller = thread;
            if (seen->owner == USER_TOP_LEVEL || found->user_lines == OST_SITE_USER_LINES ||
                !seen->line)
                return false;
        } else if (seen->owner == LIBRARY && !found->site) {
            found->site = (ost_site)seen->line << (OST_SITE_LIBRARY * OST_LINE_ID_BITS);
        }
        if (found->user_lines > 0 && found->frames_left-- == 0)
            return false;
        if (seen->owner != FRAMEWORK)
            has_pythons_root = seen->owner == STANDARD_LIBRARY;
    }
    return !has_pythons_root;
}

/* For tensors on a GPU, autograd runs on threads of its own, while backward()'s caller waits. */
__attribute__((noinline)) static ost_site search_backward(search found, PyThreadState *own)
{
    for (PyThreadState *each = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); each;
         each = PyThreadState_Next(each)) {
        ost_py_frame *frame = each == own ? NULL : ost_py_frame_innermost(each);
        if (frame && look_up(frame)->owner == IN_BACKWARD && !search_frames(&found, each))
            break;
    }
    return found.site;
}

ost_site ost_py_site(void)
{
    PyThreadState *own = PyThreadState_Get();
    search found = {.frames_left = CALLER_FRAMES};
    return search_frames(&found, own) ? search_backward(found, own) : found.site;
}

static PyThreadState *find_stuck_thread(void)
{
    /* The list begins with the newest thread. */
    PyThreadState *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    while (PyThreadState_Next(thread) && !(thread == last_caller && ost_py_frame_innermost(thread)))
        thread = PyThreadState_Next(thread);
    return thread;
}

static void copy_end(const char *text, char *end, size_t capacity)
{
    while (strlen(text) >= capacity || (*text & 0xC0) == 0x80)
        text++;
    memcpy(end, text, strlen(text) + 1);
}

void ost_py_take_stack(ost_stack *stack)
{
    if (!Py_IsInitialized())
        return;
    const PyGILState_STATE state = PyGILState_Ensure();
    for (ost_py_frame *frame = ost_py_frame_innermost(find_stuck_thread());
         frame && stack->depth < OST_STACK_FRAMES; frame = ost_py_frame_caller(frame)) {
        if (!ost_py_frame_is_complete(frame))
            continue;
        char path[PATH_BYTES], function[PATH_BYTES];
        ost_stack_frame *taken = &stack->frames[stack->depth++];
        taken->is_users = find_owner(frame, path, function) >= USER;
        taken->line = line_of(frame);
        copy_end(path, taken->path, sizeof taken->path);
        copy_end(function, taken->function, sizeof taken->function);
    }
    PyGILState_Release(state);
}

/* The site's text, and the path and number of each of the user's lines. */
static PyObject *describe(ost_site site)
{
    char text[OST_SITE_TEXT_BYTES] = "";
    ost_site_describe(&ost_py_lines, site, "", text, sizeof text);
    PyObject *lines = PyList_New(0);
    for (unsigned which = 0; lines && which < OST_SITE_USER_LINES; which++) {
        const char *path;
        const uint32_t number = ost_site_line(&ost_py_lines, site, which, &path);
        if (!number)
            break;
        PyObject *line = Py_BuildValue("(sI)", path, number);
        if (!line || PyList_Append(lines, line) < 0)
            Py_CLEAR(lines);
        Py_XDECREF(line);
    }
    if (lines)
        Py_SETREF(lines, PyList_AsTuple(lines));
    return lines ? Py_BuildValue("(NN)", PyUnicode_FromFormat("%s", text), lines) : NULL;
}

static PyObject *describe_own_site(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    ost_py_sites_trim();
    return describe(ost_py_site());
}

static PyMethodDef functions[] = {
    {"_site", describe_own_site, METH_NOARGS, NULL},
    {0},
};

int ost_py_add_sites(PyObject *module)
{
    PyObject *file = ost_py_import("os", "__file__");
    standard_library = file ? PyObject_CallMethod(file, "removesuffix", "s", "os.py") : NULL;
    Py_XDECREF(file);
    return standard_library ? PyModule_AddFunctions(module, functions) : -1;
}

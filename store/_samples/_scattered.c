/* Many reads of one file, with the GIL released once. _scattered.pyi describes the call. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

typedef struct {
    int64_t offset, start, length, row, done;
} Read;

typedef struct {
    int file;
    Py_buffer data, spans;
    Py_ssize_t at, span;
} Task;

static bool fits(const Task *task, const Read *read) {
    return read->start >= 0 && read->length >= task->at && read->length <= task->data.len - read->start &&
           read->done == 0 && (!task->span || (read->row >= 0 && read->row < task->spans.len / task->span));
}

static int64_t left(const Task *task, const Read *read) {
    return read->length + task->span - read->done;
}

/* One system call for what is left of a record. Gives its result. */
static ssize_t advance(const Task *task, Read *read, int flags) {
    char *rest = (char *)task->data.buf + read->start;
    struct iovec parts[] = {
        {rest, task->at},
        {(char *)task->spans.buf + read->row * task->span, task->span},
        {rest + task->at, read->length - task->at},
    };
    size_t first = 0, skipped = read->done;
    while (first < 2 && skipped >= parts[first].iov_len) skipped -= parts[first++].iov_len;
    parts[first] = (struct iovec){(char *)parts[first].iov_base + skipped, parts[first].iov_len - skipped};
    ssize_t count = preadv2(task->file, parts + first, 3 - first, read->offset + read->done, flags);
    if (count > 0) read->done += count;
    return count;
}

/* First take what the page cache has, and ask the disk for all the rest at once. Gives 0 or an errno. */
static int read_all(const Task *task, Read *reads, Read *end) {
    for (Read *read = reads; read < end; read++) {
        advance(task, read, RWF_NOWAIT);
        if (left(task, read)) posix_fadvise(task->file, read->offset + read->done, left(task, read), POSIX_FADV_WILLNEED);
    }
    for (Read *read = reads; read < end; read++)
        while (left(task, read)) {
            ssize_t count = advance(task, read, 0);
            if (count == 0) return ENODATA;
            if (count < 0 && errno != EINTR) return errno;
        }
    return 0;
}

static PyObject *read_records(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Task task;
    Py_buffer table;
    if (!PyArg_ParseTuple(arguments, "iw*w*w*nn", &task.file, &table, &task.data, &task.spans, &task.at, &task.span))
        return NULL;
    Read *reads = table.buf, *end = reads + table.len / sizeof(Read);
    bool sound = task.at >= 0 && task.span >= 0 && table.len % sizeof(Read) == 0;
    for (Read *read = reads; sound && read < end; read++) sound = fits(&task, read);
    if (sound) {
        int error;
        Py_BEGIN_ALLOW_THREADS
        error = read_all(&task, reads, end);
        Py_END_ALLOW_THREADS
        if ((errno = error)) PyErr_SetFromErrno(PyExc_OSError);
    } else {
        PyErr_SetString(PyExc_ValueError, "a record does not fit its buffers");
    }
    PyBuffer_Release(&table), PyBuffer_Release(&task.data), PyBuffer_Release(&task.spans);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"read", read_records, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_scattered", .m_methods = methods};

PyMODINIT_FUNC PyInit__scattered(void) {
    return PyModule_Create(&definition);
}

/* Images into the rows of a batch, with the GIL released. _kernel.pyi describes the two calls.
 *
 * libjpeg-turbo decodes. Scaling is in the fixed-point arithmetic of torch's kernel for bytes, across and
 * then down, so that a batch has the same values with this file as without it.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <math.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

#ifndef JCS_EXTENSIONS
#error "the kernel needs libjpeg-turbo, which can decode a part of an image"
#endif

#if defined(__x86_64__) && !defined(PORTABLE)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2")))
#endif

/* The bytes of a pixel while it is worked on, and so the most channels. */
#define DEPTH 4
#define LONGEST (1 << 27)
/* Colour is interpolated between neighbours, so this many more columns are decoded on each side. */
#define FRINGE 4
/* Bytes are blended so many at a time: pixels side by side, or one pixel from each of several rows. */
#define CHUNK 32
#define ROWS (CHUNK / DEPTH)

/* What is wanted along one axis of the upright image. */
typedef struct {
    int64_t mirrored, start, length, scaled, first;
} Span;

typedef struct {
    int64_t rows, columns, swapped, reduction, bicubic, flipped;
    Span down, across;
} Job;

typedef struct {
    void *data;
    size_t size;
} Scratch;

/* Output i is made of `taps[i]` pixels from `first[i]` on. All of them lie from `low` to before `high`. */
typedef struct {
    int64_t low, high, stride;
    int precision;
    int32_t *first, *taps;
    int16_t *weights;
    Scratch memory;
} Filter;

typedef struct {
    const uint8_t *origin;
    ptrdiff_t down, across, channel;
} View;

typedef struct {
    int64_t channels, height, width;
    /* What each value of each channel becomes, or NULL if they stay bytes. */
    const float *tables;
    Filter down, across;
    Scratch decoded, lines;
} Work;

static void *reserve(Scratch *scratch, size_t size) {
    if (size > scratch->size) {
        free(scratch->data);
        scratch->data = malloc(size + size / 2);
        scratch->size = scratch->data ? size + size / 2 : 0;
    }
    return scratch->data;
}

static int64_t clamp(int64_t value, int64_t low, int64_t high) {
    return value < low ? low : value > high ? high : value;
}

/* A triangle, or Keys' cubic (1981). */
static double weight_at(double x, bool bicubic) {
    x = fabs(x);
    if (!bicubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* For `count` outputs of a span, along an axis that has `full` pixels before it is reduced. */
static bool make_filter(Filter *filter, const Job *job, const Span *span, int64_t full, int64_t count) {
    if (span->start < 0 || span->start > full || span->length < 1 || span->length > full - span->start ||
        span->scaled < count || span->scaled > LONGEST || span->first < 0 || span->first > span->scaled - count)
        return false;
    /* A reduced image is rounded up to whole pixels, and mirroring brings the excess to the start. */
    int64_t by = job->reduction, start = span->start + (span->mirrored ? (by - full % by) % by : 0);
    int64_t low = start / by, size = (start + span->length + by - 1) / by - low;
    double offset = (double)start / by - low, scale = (double)span->length / by / span->scaled;
    double reach = fmax(scale, 1) * (job->bicubic ? 2 : 1), narrowing = 1 / fmax(scale, 1), largest = 0;
    int64_t stride = filter->stride = 2 * (int64_t)ceil(reach) + 1;
    double *exact = reserve(&filter->memory, (count + 1) * (stride + 2) * (sizeof(double) + sizeof(int32_t)));
    if (!exact) return false;
    filter->first = (int32_t *)(exact + (count + 1) * stride), filter->taps = filter->first + count;
    filter->weights = (int16_t *)(filter->taps + count);
    /* The precision depends on the largest weight, also of the outputs that are cropped away. */
    for (int64_t i = 0; i < span->scaled; i++) {
        int64_t at = i < span->first || i >= span->first + count ? count : i - span->first;
        double centre = offset + scale * (i + 0.5), total = 0, *row = exact + at * stride;
        int64_t first = clamp((int64_t)(centre - reach + 0.5), 0, size - 1);
        int64_t taps = clamp(clamp((int64_t)(centre + reach + 0.5), 0, size) - first, 1, stride);
        for (int64_t k = 0; k < taps; k++)
            total += row[k] = weight_at((k + first - centre + 0.5) * narrowing, job->bicubic);
        for (int64_t k = 0; k < taps; k++) largest = fmax(largest, row[k] /= total ? total : 1);
        if (at < count) filter->first[at] = low + first, filter->taps[at] = taps;
    }
    int precision = 0;
    while (precision < 22 && (int64_t)(0.5 + largest * (2 << precision)) < 1 << 15) precision++;
    for (int64_t i = 0; i < count; i++)
        for (int64_t k = i * stride; k < i * stride + filter->taps[i]; k++)
            filter->weights[k] = (int16_t)(exact[k] * (1 << precision) + (exact[k] < 0 ? -0.5 : 0.5));
    filter->precision = precision;
    filter->low = filter->first[0], filter->high = filter->first[count - 1] + filter->taps[count - 1];
    return true;
}

/* Makes one chunk from `taps` of them, which lie `step` bytes apart. */
typedef void Blend(uint8_t *target, const uint8_t *from, int64_t step, const int16_t *weights, int taps, int precision);

static inline void blend(uint8_t *target, const uint8_t *from, int64_t step, const int16_t *weights, int taps, int precision) {
    int32_t sums[CHUNK];
    for (int j = 0; j < CHUNK; j++) sums[j] = 1 << precision >> 1;
    for (int k = 0; k < taps; k++)
        for (int j = 0; j < CHUNK; j++) sums[j] += (int16_t)from[k * step + j] * weights[k];
    for (int j = 0; j < CHUNK; j++) target[j] = clamp(sums[j] >> precision, 0, 255);
}

#ifdef AVX2
/* Two taps in each multiplication, which compilers do not find. An odd one out is paired with nothing. */
AVX2 static inline void blend_pairs(
    uint8_t *target, const uint8_t *from, int64_t step, const int16_t *weights, int taps, int precision
) {
    const __m256i zero = _mm256_setzero_si256();
    const __m128i shift = _mm_cvtsi32_si128(precision);
    __m256i a = _mm256_set1_epi32(1 << precision >> 1), b = a, c = a, d = a;
    for (int k = 0; k < taps; k += 2) {
        int next = k + 1 < taps;
        __m256i pair = _mm256_set1_epi32((uint16_t)weights[k] | (uint32_t)(next ? weights[k + 1] : 0) << 16);
        __m256i one = _mm256_loadu_si256((const void *)(from + k * step));
        __m256i other = _mm256_loadu_si256((const void *)(from + (k + next) * step));
        __m256i low = _mm256_unpacklo_epi8(one, other), high = _mm256_unpackhi_epi8(one, other);
        a = _mm256_add_epi32(a, _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), pair));
        b = _mm256_add_epi32(b, _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), pair));
        c = _mm256_add_epi32(c, _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), pair));
        d = _mm256_add_epi32(d, _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), pair));
    }
    a = _mm256_packs_epi32(_mm256_sra_epi32(a, shift), _mm256_sra_epi32(b, shift));
    c = _mm256_packs_epi32(_mm256_sra_epi32(c, shift), _mm256_sra_epi32(d, shift));
    _mm256_storeu_si256((void *)target, _mm256_packus_epi16(a, c));
}
#endif

/* Makes a chunk of each of `count` columns, from `rows` rows of which `depth` channels may be read. */
static inline void interleave(uint8_t *restrict chunks, View view, int64_t rows, int64_t count, int depth) {
    /* Three bytes are read as four, except at the end of a row. */
    int64_t whole = view.channel != 1 ? 0 : depth == DEPTH ? count : depth == 3 && view.across == 3 ? count - 1 : 0;
    for (int64_t y = 0; y < ROWS; y++) {
        const uint8_t *from = view.origin + (y < rows ? y : 0) * view.down;
        uint8_t *target = chunks + y * DEPTH;
#pragma GCC unroll 4
        for (int64_t x = 0; x < whole; x++) memcpy(target + x * CHUNK, from + x * view.across, DEPTH);
        for (int64_t x = whole; x < count; x++)
            for (int c = 0; c < DEPTH; c++) target[x * CHUNK + c] = c < depth ? from[x * view.across + c * view.channel] : 0;
    }
}

/* `count` values, each `step` bytes after the last, to place `at` of the batch. */
static inline void put(void *batch, int64_t at, const uint8_t *from, ptrdiff_t step, int64_t count, const float *table) {
    if (table)
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; i++) ((float *)batch)[at + i] = table[from[i * step]];
    else
        for (int64_t i = 0; i < count; i++) ((uint8_t *)batch)[at + i] = from[i * step];
}

/* `view` begins at the filters' lowest pixels, and has `depth` channels that may be read. */
static inline __attribute__((always_inline)) bool scale_with(
    Blend blending, Work *work, View view, int depth, bool flipped, void *batch, int64_t row
) {
    const Filter down = work->down, across = work->across;
    const int64_t width = work->width, rows = down.high - down.low, columns = across.high - across.low;
    const int64_t size = (width + ROWS - 1) / ROWS * CHUNK;
    uint8_t *chunks = reserve(&work->lines, (columns + width) * CHUNK + (1 + rows + ROWS) * size);
    if (!chunks) return false;
    uint8_t *scaled = chunks + columns * CHUNK, *finished = scaled + width * CHUNK, *lines = finished + size;
    for (int64_t y = 0; y < rows; y += ROWS) {
        interleave(chunks, (View){view.origin + y * view.down, view.down, view.across, view.channel}, rows - y, columns, depth);
        for (int64_t x = 0; x < width; x++) {
            const uint8_t *from = chunks + (across.first[x] - across.low) * CHUNK;
            blending(scaled + x * CHUNK, from, CHUNK, across.weights + x * across.stride, across.taps[x], across.precision);
        }
        for (int64_t x = 0; x < width; x++)
            for (int k = 0; k < ROWS; k++) memcpy(lines + (y + k) * size + x * DEPTH, scaled + x * CHUNK + k * DEPTH, DEPTH);
    }
    for (int64_t y = 0; y < work->height; y++) {
        const uint8_t *from = lines + (down.first[y] - down.low) * size;
        for (int64_t j = 0; j < size; j += CHUNK)
            blending(finished + j, from + j, size, down.weights + y * down.stride, down.taps[y], down.precision);
        for (int64_t c = 0; c < work->channels; c++) {
            int64_t at = ((row * work->channels + c) * work->height + y) * work->width;
            const float *table = work->tables ? work->tables + 256 * c : NULL;
            if (flipped)
                put(batch, at, finished + (width - 1) * DEPTH + c, -DEPTH, work->width, table);
            else
                put(batch, at, finished + c, DEPTH, work->width, table);
        }
    }
    return true;
}

#ifdef AVX2
AVX2 static bool scale_in_pairs(Work *work, View view, int depth, bool flipped, void *batch, int64_t row) {
    return scale_with(blend_pairs, work, view, depth, flipped, batch, row);
}
#endif

static bool scale(Work *work, View view, int depth, bool flipped, void *batch, int64_t row) {
#ifdef AVX2
    if (__builtin_cpu_supports("avx2")) return scale_in_pairs(work, view, depth, flipped, batch, row);
#endif
    return scale_with(blend, work, view, depth, flipped, batch, row);
}

typedef struct {
    struct jpeg_error_mgr manager;
    jmp_buf escape;
} Trouble;

static void give_up(j_common_ptr decoder) {
    longjmp(((Trouble *)decoder->err)->escape, 1);
}

static void give_up_if_warned(j_common_ptr decoder, int level) {
    if (level < 0) give_up(decoder);
}

/* A rectangle of the image as it is stored, after any reduction. */
typedef struct {
    int64_t top, bottom, left, right;
} Region;

static bool read_region(j_decompress_ptr decoder, const Job *job, Region region, Scratch *scratch, View *view) {
    jpeg_read_header(decoder, TRUE);
    if (decoder->image_height != job->rows || decoder->image_width != job->columns) return false;
    decoder->out_color_space = JCS_EXT_RGBX;
    decoder->scale_num = 1, decoder->scale_denom = job->reduction;
    jpeg_start_decompress(decoder);
    JDIMENSION left = clamp(region.left - FRINGE, 0, LONGEST), height = decoder->output_height;
    JDIMENSION width = clamp(region.right + FRINGE, 0, decoder->output_width) - left;
    jpeg_crop_scanline(decoder, &left, &width);
    size_t stride = (size_t)width * DEPTH;
    uint8_t *pixels = reserve(scratch, (region.bottom - region.top + 1) * stride);
    if (!pixels) return false;
    jpeg_skip_scanlines(decoder, region.top);
    for (int64_t y = 0; y < region.bottom - region.top; y++)
        if (jpeg_read_scanlines(decoder, &(JSAMPROW){pixels + y * stride}, 1) != 1) return false;
    /* Most damage shows only at the end of the data, so that is reached where it costs little. */
    if (height - region.bottom <= height / 8) {
        if (region.bottom < height) {
            jpeg_skip_scanlines(decoder, height - region.bottom - 1);
            jpeg_read_scanlines(decoder, &(JSAMPROW){pixels + (region.bottom - region.top) * stride}, 1);
        }
        jpeg_finish_decompress(decoder);
    }
    *view = (View){pixels + (region.left - left) * DEPTH, stride, DEPTH, 1};
    return true;
}

static bool decode(const Py_buffer *file, const Job *job, Region region, Scratch *scratch, View *view) {
    struct jpeg_decompress_struct decoder = {0};
    Trouble trouble;
    volatile bool done = false;
    decoder.err = jpeg_std_error(&trouble.manager);
    trouble.manager.error_exit = give_up, trouble.manager.emit_message = give_up_if_warned;
    if (!setjmp(trouble.escape)) {
        jpeg_create_decompress(&decoder);
        jpeg_mem_src(&decoder, file->buf, file->len);
        done = read_region(&decoder, job, region, scratch, view);
    }
    jpeg_destroy_decompress(&decoder);
    return done;
}

static bool render_one(Work *work, const Py_buffer *image, const Job *job, void *batch, int64_t row) {
    bool is_file = image->ndim == 1;
    int64_t by = job->reduction;
    if (image->itemsize != 1 || job->rows < 1 || job->rows > LONGEST || job->columns < 1 || job->columns > LONGEST)
        return false;
    if (is_file ? image->strides[0] != 1 || work->channels != 3 || (by != 1 && by != 2 && by != 4 && by != 8)
                : image->ndim != 3 || by != 1 || image->shape[0] != job->rows || image->shape[1] != job->columns ||
                      image->shape[2] != work->channels)
        return false;
    int64_t height = job->swapped ? job->columns : job->rows, width = job->swapped ? job->rows : job->columns;
    if (!make_filter(&work->down, job, &job->down, height, work->height) ||
        !make_filter(&work->across, job, &job->across, width, work->width))
        return false;

    int64_t rows = work->down.high - work->down.low, columns = work->across.high - work->across.low;
    int64_t top = job->down.mirrored ? (height + by - 1) / by - work->down.high : work->down.low;
    int64_t left = job->across.mirrored ? (width + by - 1) / by - work->across.high : work->across.low;
    Region region = job->swapped ? (Region){left, left + columns, top, top + rows}
                                 : (Region){top, top + rows, left, left + columns};
    View view;
    if (!is_file) {
        view = (View){image->buf, image->strides[0], image->strides[1], image->strides[2]};
        view.origin += region.top * view.down + region.left * view.across;
    } else if (!decode(image, job, region, &work->decoded, &view)) {
        return false;
    }
    if (job->swapped) view = (View){view.origin, view.across, view.down, view.channel};
    if (job->down.mirrored) view.origin += (rows - 1) * view.down, view.down = -view.down;
    if (job->across.mirrored) view.origin += (columns - 1) * view.across, view.across = -view.across;
    return scale(work, view, is_file ? DEPTH : work->channels, job->flipped, batch, row);
}

/* Takes a batch and its tables, and checks that they go together. Both are released by the caller. */
static bool take_batch(PyObject *given, Py_buffer *batch, const Py_buffer *tables) {
    if (PyObject_GetBuffer(given, batch, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)) return false;
    if (batch->ndim == 4 && batch->len && batch->itemsize == (tables->len ? (Py_ssize_t)sizeof(float) : 1) &&
        (!tables->len || tables->len == batch->shape[1] * 256 * (Py_ssize_t)sizeof(float)))
        return true;
    PyErr_SetString(PyExc_ValueError, "the batch does not go with its tables");
    return false;
}

static PyObject *render(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *list, *target, *result = NULL;
    Py_buffer jobs, tables, batch = {0}, *images = NULL;
    Py_ssize_t taken = 0;
    if (!PyArg_ParseTuple(arguments, "O!y*y*O", &PyList_Type, &list, &jobs, &tables, &target)) return NULL;
    Py_ssize_t count = PyList_Size(list);
    if (!take_batch(target, &batch, &tables)) goto release;
    if (batch.shape[0] != count || batch.shape[1] > DEPTH || jobs.len != count * (Py_ssize_t)sizeof(Job)) {
        PyErr_SetString(PyExc_ValueError, "the batch does not go with its images and jobs");
        goto release;
    }
    if (!(images = calloc(count, sizeof(Py_buffer) + 1))) {
        PyErr_NoMemory();
        goto release;
    }
    for (; taken < count; taken++)
        if (PyObject_GetBuffer(PyList_GetItem(list, taken), &images[taken], PyBUF_STRIDES)) goto release;

    char *done = (char *)(images + count);
    Work work = {.channels = batch.shape[1], .height = batch.shape[2], .width = batch.shape[3]};
    work.tables = tables.len ? tables.buf : NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; row < count; row++)
        done[row] = render_one(&work, &images[row], (const Job *)jobs.buf + row, batch.buf, row);
    free(work.down.memory.data), free(work.across.memory.data), free(work.decoded.data), free(work.lines.data);
    Py_END_ALLOW_THREADS
    result = PyBytes_FromStringAndSize(done, count);
release:
    while (taken) PyBuffer_Release(&images[--taken]);
    free(images);
    PyBuffer_Release(&batch), PyBuffer_Release(&tables), PyBuffer_Release(&jobs);
    return result;
}

/* The top and left of a sample's crop, which may lie outside it, and whether the crop is then flipped. */
typedef struct {
    int64_t top, left, flipped;
} Shift;

static void paint(void *batch, int64_t at, uint8_t value, int64_t count, const float *table) {
    if (!table) {
        memset((uint8_t *)batch + at, value, count);
        return;
    }
    const float converted = table[value];
    for (int64_t i = 0; i < count; i++) ((float *)batch)[at + i] = converted;
}

static void shift_all(const Py_buffer *images, const Shift *shifts, const uint8_t *fill, const float *tables, Py_buffer *batch) {
    int64_t channels = images->shape[1], rows = images->shape[2], columns = images->shape[3];
    int64_t height = batch->shape[2], width = batch->shape[3];
    for (int64_t plane = 0; plane < images->shape[0] * channels; plane++) {
        Shift shift = shifts[plane / channels];
        int64_t top = clamp(shift.top, -height, rows), left = clamp(shift.left, -width, columns);
        int64_t first = clamp(left, 0, columns), inside = clamp(left + width, 0, columns) - first;
        int64_t before = shift.flipped ? clamp(left + width - columns, 0, width) : first - left;
        const float *table = tables ? tables + 256 * (plane % channels) : NULL;
        if (inside < width || top < 0 || top + height > rows)
            paint(batch->buf, plane * height * width, fill[plane % channels], height * width, table);
        for (int64_t y = clamp(-top, 0, height); inside && y < clamp(rows - top, 0, height); y++) {
            const uint8_t *line = (const uint8_t *)images->buf + (plane * rows + top + y) * columns + first;
            int64_t at = (plane * height + y) * width + before;
            if (shift.flipped)
                put(batch->buf, at, line + inside - 1, -1, inside, table);
            else
                put(batch->buf, at, line, 1, inside, table);
        }
    }
}

static PyObject *shift(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source, *target;
    Py_buffer shifts, fill, tables, images = {0}, batch = {0};
    if (!PyArg_ParseTuple(arguments, "Oy*y*y*O", &source, &shifts, &fill, &tables, &target)) return NULL;
    if (take_batch(target, &batch, &tables) && !PyObject_GetBuffer(source, &images, PyBUF_C_CONTIGUOUS)) {
        if (images.ndim == 4 && images.itemsize == 1 && images.shape[0] == batch.shape[0] &&
            images.shape[1] == batch.shape[1] && fill.len == batch.shape[1] &&
            shifts.len == batch.shape[0] * (Py_ssize_t)sizeof(Shift)) {
            Py_BEGIN_ALLOW_THREADS
            shift_all(&images, shifts.buf, fill.buf, tables.len ? tables.buf : NULL, &batch);
            Py_END_ALLOW_THREADS
        } else {
            PyErr_SetString(PyExc_ValueError, "the batch does not go with its images, shifts and fill");
        }
    }
    PyBuffer_Release(&batch), PyBuffer_Release(&images);
    PyBuffer_Release(&tables), PyBuffer_Release(&fill), PyBuffer_Release(&shifts);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"render", render, METH_VARARGS, NULL}, {"shift", shift, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    return PyModule_Create(&definition);
}

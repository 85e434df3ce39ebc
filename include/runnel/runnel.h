/* Runnel's C API: the routes of `runnel serve`, called in-process.
 *
 * Options are the server's flags, and requests and responses use its JSON, so new features need no new functions.
 * Strings are null-terminated UTF-8. Every function may be called from any thread or from a callback. No function
 * throws, exits, handles a signal or prints. A callback must not throw, call longjmp or exit its thread. After a fork,
 * the child must open its own models: requests to an inherited model fail with status 500.
 */
#ifndef RUNNEL_RUNNEL_H
#define RUNNEL_RUNNEL_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C */
typedef struct runnel_model runnel_model;
typedef struct runnel_request runnel_request;

/* `text` is valid until the callback returns. `user` is the pointer that was passed with the callback. */
typedef void (*runnel_callback)(const char* text, void* user);
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

/* Returns the library version, such as "0.1.0". */
const char* runnel_version(void);

/* Loads a model. `options` is a NULL-terminated array, such as {"-m", "model.gguf", "-c", "4096", NULL}.
 *
 * `on_log` may be NULL. It is called once per log line from this function and runnel_request_run, possibly on several
 * threads concurrently, until the model is closed and its last runnel_request_run has returned.
 *
 * On failure, returns NULL and writes a message, truncated to `error_size` bytes, to `error`, which may be NULL. */
runnel_model* runnel_open(const char* const* options, runnel_callback on_log, void* user, char* error,
                          size_t error_size);

/* Cancels the model's running requests without blocking. The model is freed when its last running request
 * returns. Requests that have not started fail with status 503. Every request still requires runnel_request_free.
 * `model` must not be used after this call. Does nothing if `model` is NULL. */
void runnel_close(runnel_model* model);

/* Creates a request for `route`, such as "/v1/chat/completions". `body` is JSON, or NULL for a GET route. Both are
 * copied here and validated by runnel_request_run. Returns NULL only if allocation fails. */
runnel_request* runnel_request_new(runnel_model* model, const char* route, const char* body);

/* Runs the request to completion and returns its HTTP status, 200 on success. With "stream": true, `on_chunk` receives
 * the JSON of each chunk on the calling thread; otherwise `on_chunk` may be NULL. Requests that run concurrently on
 * separate threads are batched. A request runs once; a second call returns 409. */
int runnel_request_run(runnel_request* request, runnel_callback on_chunk, void* user);

/* Cancels the request; callable before, during or after runnel_request_run. Generation stops within one step, and
 * the response has the partial output and the finish reason "cancelled". Does nothing if `request` is NULL. */
void runnel_request_cancel(runnel_request* request);

/* Returns the response body after runnel_request_run has returned: an {"error": ...} object if the status was not
 * 200, and "" after a successful stream or an allocation failure. The string is valid until the request is freed. */
const char* runnel_request_reply(const runnel_request* request);

/* Frees `request`, which no other call may be using, including runnel_request_run. Does nothing for NULL. */
void runnel_request_free(runnel_request* request);

#ifdef __cplusplus
}
#endif

#endif

/* Sends one chat request to a model in this process, and prints the response or each of its chunks as a line of JSON.
 *
 *     cc ask.c -o ask $(pkg-config --cflags --libs runnel)
 *     ./ask '{"messages": [{"role": "user", "content": "Hello."}], "stream": true}' -m model.gguf
 */
#include <runnel/runnel.h>
#include <stdio.h>

static void print_line(const char* text, void* stream) {
    fprintf(stream, "%s\n", text);
    fflush(stream);
}

int main(int argc, char** argv) {
    if (argc < 2) {
        fprintf(stderr, "usage: %s REQUEST OPTION...\n", argv[0]);
        return 2;
    }

    char error[512];
    const char* const* options = (const char* const*)argv + 2; /* argv ends with NULL */
    runnel_model* model = runnel_open(options, print_line, stderr, error, sizeof error);
    if (model == NULL) {
        print_line(error, stderr);
        return 1;
    }

    runnel_request* request = runnel_request_new(model, "/v1/chat/completions", argv[1]);
    const int status = runnel_request_run(request, print_line, stdout);
    const char* response = runnel_request_reply(request);
    if (response[0] != '\0') print_line(response, status == 200 ? stdout : stderr);

    runnel_request_free(request);
    runnel_close(model);
    return status == 200 ? 0 : 1;
}

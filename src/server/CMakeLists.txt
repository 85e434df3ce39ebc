runnel_module(server PUBLIC runnel_service PRIVATE runnel_wire libs::boost libs::crypto)

# Embeds the chat page as one HTML file. Its scripts share one scope, and run in this order.
set(scripts dom storage server settings markdown turns attachments turn_view chat chat_list main)
list(TRANSFORM scripts REPLACE .+ web/\\0.js)
runnel_read_files(scripts ${scripts})
runnel_read_files(marked ${RUNNEL_MARKED})
runnel_read_files(style web/style.css)
runnel_read_files(page web/index.html)
string(CONFIGURE "${page}" page @ONLY)
runnel_embed(runnel_server web_page "${page}")

# GCC's ThreadSanitizer does not support the fences around Asio's handlers, but does track the locks that order them.
target_compile_options(runnel_server PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)

# Connections wait for socket readiness, which I/O completion ports only emulate, so Asio uses select on Windows.
target_compile_definitions(runnel_server PRIVATE $<$<PLATFORM_ID:Windows>:BOOST_ASIO_DISABLE_IOCP>)

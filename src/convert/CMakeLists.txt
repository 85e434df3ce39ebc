runnel_module(convert PUBLIC runnel_ops PRIVATE runnel_models runnel_tokenizer libs::eigen)
set_source_files_properties(gptq.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
    COMPILE_OPTIONS -O2 COMPILE_DEFINITIONS "EIGEN_NO_DEBUG;EIGEN_MPL2_ONLY;EIGEN_DONT_PARALLELIZE")

# Merging an adapter is a matmul over all model weights, so it is vectorized in every preset.
set_source_files_properties(lora.cpp PROPERTIES COMPILE_OPTIONS -O3)

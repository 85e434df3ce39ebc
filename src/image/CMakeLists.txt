runnel_module(image PUBLIC runnel_formats PRIVATE libs::jpeg libs::png libs::webp libs::stb)

# Optimized in every preset: resampling a photo takes several hundred million multiplications.
set_source_files_properties(resample.cpp PROPERTIES COMPILE_OPTIONS -O3)

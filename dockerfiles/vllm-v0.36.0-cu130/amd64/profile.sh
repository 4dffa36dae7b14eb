case ":$PATH:" in *:/opt/vllm/bin:/usr/local/cuda/bin:/usr/local/nvidia/bin:*) ;; *) export PATH=/opt/vllm/bin:/usr/local/cuda/bin:/usr/local/nvidia/bin:"$PATH" ;; esac

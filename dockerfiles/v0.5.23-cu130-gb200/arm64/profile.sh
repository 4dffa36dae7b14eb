case ":$PATH:" in *:/opt/sglang/bin:/usr/local/cuda/bin:/usr/local/nvidia/bin:*) ;; *) export PATH=/opt/sglang/bin:/usr/local/cuda/bin:/usr/local/nvidia/bin:"$PATH" ;; esac

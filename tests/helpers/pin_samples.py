"""Files of every format that `pin` reads, marked as tests/helpers/pins.py explains."""

YAML = [
    "image: «app:1» # image: other:2\n# image: app:1\nnote: 'image: app:1'",
    "recipe:\n  image: \"«team/app:1»\"\n  model:\n    container: '«registry.example#team/app:1»'\n",
    "x-image: &app «app:1»\nservices:\n  a: {image: *app}\n  b:\n    image: *app\n",
    "base: &base\n  image: !!str &app «app:1»\nworker:\n  <<: *base\n",
    "---\nimage: «a:1»\n...\n---\n# nothing\n---\nspec:\n  containers:\n  - name: a\n    image: «b:1»\n",
    '{"image": "«a:1»", "nested": [{"containerImage": "«b:2»"}]}',
    "image: >- # app:1\n  «app:1»\nscript: |\n  image: not:this\n",
    "image:\n  «app:1»\nimage2: app:1\n",
    "image:\t«app:1»\t# tabs\n",
    "resources:\n  image_id: docker:«r.example/team/app:1»\nrun: docker pull «b:1»\n",
    "resources:\n  any_of:\n  - image_id: {east: 'docker:«a:1»', west: ami-0}\n  - image_id: skypilot:gpu\n",
    "open: '{{'\nimage: «app:1»\nclose: '}}'\n",
    '{"title": "\\ud83d\\udc33", "image": "«app:1»"}',
    "title: naïve 🐳 模型\nimage: «docker://app:1»\n",
    "image: ${IMAGE:-«app:1»}\n",
    '{{- if .Values.on }}\n{{/* image: x:1\n*/}}\nname: {{ include "n" . }}-a\nlabels:\n'
    "  {{- toYaml .Values.labels | nindent 2 }}\nimage: «app:1»\n"
    "{{- else }} # c\nimage: «app:2»\n{{- end }}\n",
    "{% for n in nodes %}\n- name: {{ n }}\n  image: «app:1»\n{% endfor %}\n",
    "jobs:\n  a:\n    if: ${{ always() }}\n    container: «app:1»\n  b:\n    container: {image: «app:2»}\n",
    "build: 7\nimage: «app:1»\n",
    "image:\nnext: {image: null}\n",
    '{"image": "team\\/«app:1»"}',
    "limits: {image: 4}\nuse: {image: true}\ninputs: [{image: 'https://127.0.0.1/a'}, {image: cats/a.png}]\n",
    "taken: {image: 2024-01-01}\nmask: {image: 0x1f}\n",
    "text: |\n  {{ question }}\n  more\nimage: «app:1»\n",
    "model: {container: '«app:1»'}\nexporter: {container_image: exporter}\n",
    "image: «app→app:latest@DIGEST»\n",
    "sidecarImage: «a:1»\nnginx_container: «b:1»\nvmImage: ubuntu-latest\nimage_size: '4:3'\n",
    "containers: {small: '«a:1»', big: /mnt/b.sqsh}\nimages: ['«c:1»', d.png]\nmodel: {container: small}\n",
    "env: [{name: WORKER_IMAGE, value: '«a:1»'}, {name: ADDRESS, value: 'db:5432'}]\n"
    "args: ['--image=«b:1»']\n",
]

COMPOSE = [
    "services:\n  a: {build: ., image: 'own:1'}\n  b: {image: 'own:1'}\n  c: {image: '«app:1»'}\n",
    "x-base: &x {build: {context: .}}\nservices:\n  web: {<<: *x, image: 'own:1'}\n",
    "version: '3'\nservices:\n  a:\n    image: ${REGISTRY:-r.example}/app:${TAG:-«1»}\n",
    "services:\n  a:\n    image: «db→db:latest@DIGEST»\n    environment: {TAG: x}\n",
    "services:\n  a:\n    build:\n      args: {BASE_IMAGE: '«a:1»'}\n      tags: ['r.example/own:1']\n"
    "      additional_contexts: {b: 'docker-image://«b:1»'}\n"
    "      dockerfile_inline: |\n        FROM «c:1»\n        RUN true\n",
]

CI = [
    "on: push\njobs:\n  a:\n    container: «node→node:latest@DIGEST»\n    services: {db: '«db:1»'}\n"
    "    steps:\n    - uses: docker://«a:1»\n    - uses: actions/checkout@v4\n"
    "    - run: |\n        echo ${{ github.sha }}\n        docker run --rm \\\n          «b:1» true\n",
    "on: push\njobs:\n  a:\n    strategy:\n      matrix:\n        os: ['«a:1»']\n"
    "        include: [{os: '«b:1»'}]\n"
    "    container: ${{ matrix.os }}\n",
    "on: push\nenv: {IMAGE: 'own:1', BASE: '«a:1»'}\njobs:\n  a:\n    container: ${{ env.BASE }}\n"
    "    steps:\n"
    '    - run: docker build -t "$IMAGE" .\n    - run: docker run ${{ env.IMAGE }}\n'
    "    - uses: docker/build-push-action@v6\n      with: {tags: 'r.example/own:2'}\n",
    "runs: {using: docker, image: Dockerfile}\n---\nruns: {using: docker, image: 'docker://«a:1»'}\n",
    "image: «a:1»\nbuild:\n  stage: build\n  script: [make]\n",
    "job:\n  image:\n    name: «a:1»\n    entrypoint: ['']\n  services:\n  - «b:1»\n  - name: «c:1»\n"
    "    alias: db\n  script:\n  - docker pull «d:1»\nother: {image: !reference [job, image], script: [x]}\n",
    "job: {image: $BASE, script: [x], parallel: {matrix: [{BASE: ['«a:1»', '«b:1»']}]}}\n",
    "on: {workflow_call: {inputs: {base: {default: '«a:1»'}}}}\n"
    "jobs:\n  a:\n    container: ${{ inputs.base }}\n",
    "variables: {TAG: '«1»'}\njob: {image: 'app:$TAG', script: [x]}\n",
    "job: {image: {name: «a→a:latest@DIGEST»}, script: [x], tags: [gpu]}\n",
]

MANIFESTS = [
    "kind: ConfigMap\ndata:\n  pod.yaml: |\n    # é\n    image: «a:1»\n    ---\n    image: '«b:1»'\n"
    '  other: "name: x\\nimage: \\"«c:1»\\"\\n"\n  c.json: \'{"image": "«d:1»"}\'\n'
    "  run.sh: |\n    docker run «e:1»\n  notes: |\n    An image: is [ nice\n",
    "kind: ConfigMap\ndata:\n  a.yaml: |\n    data:\n      b.yaml: |-\n        image:\n"
    "          repository: app\n          tag: «v1»\n",
    "prompt: |\n  Describe this.\n  image: not:this\n",
    "kind: Pod\nspec:\n  containers:\n  - {name: a, image: «db→db:latest@DIGEST»}\n",
    "patches:\n- patch: |-\n    - op: replace\n      path: /spec/containers/0/image\n      value: «a:1»\n",
]

VALUES = [
    "image:\n  repository: team/app  # c\n  tag: «v1»  # c\n  pullPolicy: Always\n",
    "image: {registry: r.example, repository: team/app, tag: '1', digest: '«→DIGEST»'}\n",
    "image:\n  repository: app\n  digest:«→ DIGEST»\n  tag: 1.5\n",
    "image:\n  repo: app\n  tag: v1\n  digest: «~→DIGEST»\n",
    "image: {repository: app, tag: «v1», sha: ''}\n",
    "image: {repository: app, tag: «v1», digest: '', useDigest: false}\n",
    "server:\n  image: team/app\n  tag: «v1»\n",
    "image: team/app\nimageTag: «v1»\nproxyImage: proxy\nproxyImageTag: «v2»\n",
    'imageRepository: team/app\nimage_tag: v1\nimageDigest: "«→DIGEST»"\n',
    "image: {repository: '«r.example/app:1»', tag: ''}\nside: {image: {uri: '«team/b:1»'}}\n",
    "image: {name: team/app, version: «v1»}\n",
    "images:\n  api: {repository: team/api, tag: «v1»}\n",
    "engine: {repository: team/app, tag: «v1»}\nsource: {repository: 'https://git.example/a', tag: v1}\n",
    "toolkit: {repository: r.example/k8s, image: toolkit, version: «v1»}\n",
    "image: {registry: r.example, name: 'team/«app:1»'}\n",
    "x: &i {repository: app, tag: «v1»}\na: {image: *i}\nb: {image: {<<: *i}}\n",
    "base: &b {image: {repository: app, tag: &t «v1»}}\nb: {image: {repository: app, tag: *t}}\n",
    "release: &t v1\na:\n  repository: team/a\n  tag: «*t→v1@DIGEST»\nb: {image: b, tag: «*t→v1@DIGEST»}\n",
    "a: {image: a, tag: &t «v1»}\nb: {image: b, tag: «*t→v1@DIGEST»}\nc: {image: a, tag: *t}\n",
    "release: &t v1\nimage: {repository: app, tag: *t, digest: '«→DIGEST»'}\n",
    '{"image": {"repository": "app", "tag": «7→"7@DIGEST"»}}',
]

KUSTOMIZATIONS = [
    "images:\n- name: app\n  newName: r.example/app\n  newTag: v1  # c«→\n  digest: DIGEST»\nresources: []\n",
    "images:\n  - newTag: '1.10'«→\n    digest: DIGEST»\n    name: team/app",
    "images: [{name: app, newTag: v1«→, digest: DIGEST»}]\n",
    '{"images": [{"name": "app", "newTag": "v1"«→, "digest": "DIGEST"»}]}',
    "images:\n- name: app\n  digest: DIGEST\n",
    "kind: ConfigMap\ndata:\n  k.yaml: |\n    images:\n    - name: a\n      newTag: v1«→\n"
    "      digest: DIGEST»\n",
]

DOCKERFILES = [
    "# FROM not:this\nfrom «app:1» as Build\nFROM build\nFROM scratch\n"
    "COPY --from=build / /\nCOPY --from=0 / /",
    "FROM --platform=$BUILDPLATFORM \\\n  # why\n\n  «app:1» \\  \n  AS app\nFROM app\n",
    'ARG A=1 BASE="«app:1»"\nARG NEXT=$BASE\nARG UNUSED=other:1\nFROM ${NEXT}\nFROM $BASE\nARG BASE=late:1\n',
    "ARG BASE\nFROM ${BASE:-«app:1»}\n",
    "FROM «a:1»\nCOPY --parents --from=«b:1» / /\nRUN --mount=type=bind,from=«c:1»,dst=/c cp --from=d:1 x\n",
    "FROM «a:1»\nRUN python <<'PY' && cat <<-END\nfrom os import path\nPY\nFROM x:1\n\tEND\nFROM «b:1»\n",
    'FROM «a:1»\nRUN echo "a <<b" $((1<<2)) \\\n  from x:1\nFROM «b:1»\n',
    "# escape=`\nFROM `\n  «a:1»\nWORKDIR C:\\\nFROM «b:1»\n",
    "ARG REGISTRY=r.example\nARG TAG=«1»\nFROM ${REGISTRY}/app:v${TAG}\n",
    "FROM «a:1»\nRUN python3 - << EOF\nfrom os import path\nEOF\nRUN echo $((1 << 2))\nFROM «b:1»\n",
    "FROM «a:1»\nONBUILD COPY --from=«b:1» /a /b\nONBUILD COPY --from=builder /a /b\n",
    "FROM «a:1» AS base-amd64\nCOPY --from=later / /\nFROM base-${TARGETARCH} AS later\n",
    "FROM «a:1»\nARG TOOL=«b:1»\nRUN --mount=type=cache,target=/c --mount=from=$TOOL,target=/t true\n",
]

SCRIPTS = [
    "#!/bin/bash\n#SBATCH --container-image=«r.example#team/app:1»  # é\n##SBATCH --container-image=a:1\n"
    "#SBATCH --container-image r.example\\#«team/app:1»\n"
    "srun -N1 --container-image '«r.example#team/app:1»' x\n",
    'IMAGE="${IMAGE:-«a:1»}"\nARGS=(--container-image="$IMAGE" -N1)\nsrun "${ARGS[@]}" true\n',
    ': "${BASE:=«a:1»}"\nTAG=«2»\nsrun --container-image=$BASE x\nsrun --container-image=b:$TAG x\n',
    'F="$HOME/a.sqsh"\nenroot import -o "$F" docker://me@«r.example#a:1»\nsrun --container-image="$F" x\n',
    'srun bash -c "enroot import -o \\"$F\\" docker://«a:1»"\nsbatch --wrap=\'docker pull «b:1»\'\n',
    'A="--container-image=«a:1»"\nB="-N1 --container-image «b:1»"\nsrun $A $B x\n',
    'ALL=(«a:1» «b:1»)\nfor each in "${ALL[@]}"; do docker pull "$each"; done\n',
    'fetch() { retry 3 docker pull "$1"; }\nfetch «a:1»\nfetch «b:1»\n',
    "cat > inner.sh <<EOF\ndocker run «a:1»\nEOF\nbash inner.sh\n",
    'RUN="docker run --rm"\nRUN="$RUN -v /a:/b $MORE"\n$RUN «a:1»\n',
    "apptainer exec --nv docker://«a:1→a@DIGEST» true\n",
    'OPTIONS="--gpus all"\nsudo docker run $OPTIONS $MORE -p 80:80 -v /a:/b --rm \\\n'
    "  «a:1» serve b:2 >log\n",
    "docker build -t own:1 .\ndocker run own:1\ndocker pull «a:1»\ndocker tag «a:1» r.example/own:2\n"
    "docker push r.example/own:2\ndocker compose run web\ndocker exec web true\n",
    "for each in «a:1» «b:1»; do podman pull -q $each; done\nif x; then I=«c:1»; else I=«d:1»; fi\n"
    "docker run $I\n",
    "# docker run a:1\necho docker run a:1\ncat <<EOF\ndocker run a:1\nEOF\ncurl localhost:30000/health\n",
    "kubectl apply -f - <<EOF\nimage: «a:1»\nEOF\nsbatch <<'EOF'\n#SBATCH --container-image=«b:1»\nEOF\n",
]

SAMPLES = [
    *(("recipe.yaml", each) for each in [*YAML, *COMPOSE, *CI, *MANIFESTS]),
    *(("values.yaml", each) for each in VALUES),
    *(("kustomization.yaml", each) for each in KUSTOMIZATIONS),
    *(("Dockerfile", each) for each in DOCKERFILES),
    *(("job.sbatch", each) for each in SCRIPTS),
]

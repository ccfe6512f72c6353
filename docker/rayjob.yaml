# GLM-5.2 learns Mario on two nodes of 8 B200s. It needs KubeRay 1.6 or later; docs/scaling.md says what to set first.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: nibble-data
spec:
  accessModes: [ReadWriteMany] # Every node reads the base, and the run folder, from here.
  resources:
    requests:
      storage: 1Ti
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: glm-mario
spec:
  entrypoint: >-
    /opt/nibble/docker/supervise.sh /data/runs/glm-5.2-mario.collapsed
    nibble train glm-5.2-mario run_dir=/data/runs/glm-5.2-mario model.device=cuda
  backoffLimit: 3 # Each retry has a new cluster, and goes on from the last checkpoint.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token # KubeRay makes the token, and keeps it in a Secret.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          terminationGracePeriodSeconds: 900 # For a step to end, and its checkpoint to be written.
          securityContext: &security
            runAsNonRoot: true
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
          initContainers:
            - name: claim-volume # The workers wait for the head, so it is done before they write.
              image: &image nibble:cuda
              command: [/opt/nibble/docker/claim_volume.sh, /data]
              securityContext: {runAsUser: 0, runAsNonRoot: false}
              volumeMounts:
                - {name: data, mountPath: /data}
          containers:
            - name: head
              image: *image
              env: &env
                - name: XDG_CACHE_HOME
                  value: /data/cache # Converted bases, and the kernels that SGLang compiles.
              envFrom: &keys
                - secretRef:
                    name: nibble-keys # WANDB_API_KEY and HF_TOKEN, if you have them.
                    optional: true
              resources:
                limits: {cpu: "8", memory: 64Gi}
              volumeMounts: &mounts
                - {name: data, mountPath: /data}
                - {name: shm, mountPath: /dev/shm}
              lifecycle:
                preStop:
                  exec:
                    # Not `ray job stop`: KubeRay would not retry a stopped job after an eviction.
                    command:
                      - sh
                      - -c
                      - >-
                        file=${TMPDIR:-/tmp}/nibble.pid; test -e "$file" || exit 0;
                        kill "$(cat "$file")"; while test -e "$file"; do sleep 1; done
          volumes: &volumes
            - name: data
              persistentVolumeClaim: {claimName: nibble-data}
            - name: shm
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: b200
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 900
            securityContext: *security
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env: *env
                envFrom: *keys
                resources:
                  limits: {cpu: "64", memory: 1Ti, nvidia.com/gpu: "8"}
                volumeMounts: *mounts
                lifecycle:
                  preStop:
                    exec:
                      # The run needs its actors until it has saved.
                      command: [sh, -c, "while pgrep -f '^ray::Host' >/dev/null; do sleep 1; done"]
            volumes: *volumes

# One run on a cluster that KubeRay (1.6 or later) makes for it: kubectl create -f deploy/kubernetes/ray-job.yaml
# The driver runs on the head, which alone has the records and the signing key, and offers no CPU to trials.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: ray-records, namespace: stateward}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 10Gi}}
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: trials-on-ray, namespace: stateward}
spec:
  entrypoint: stateward run -c /suite/stateward.yaml --agent careful -n 20 -j 16 --ray auto
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: stateward-example-ray:local
          securityContext: &container-security
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          containers:
            - name: head
              image: stateward-example-ray:local
              env:
                - {name: STATEWARD_SIGNING_KEY, value: /run/secrets/signing/key}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
              securityContext: *container-security
              volumeMounts:
                - {name: records, mountPath: /var/lib/stateward}
                - {name: signing, mountPath: /run/secrets/signing, readOnly: true}
          volumes:
            - {name: records, persistentVolumeClaim: {claimName: ray-records}}
            - {name: signing, secret: {secretName: signing, defaultMode: 0440}}
    workerGroupSpecs:
      - groupName: trials
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {num-cpus: "4"}
        template:
          spec:
            automountServiceAccountToken: false
            securityContext: *pod-security
            containers:
              - name: worker
                image: stateward-example-ray:local
                resources:
                  requests: {cpu: "4", memory: 4Gi}
                  limits: {memory: 4Gi}
                securityContext: *container-security

{{- $any := ternary "[::]" "0.0.0.0" .Values.ipv6 }}
{{- /* Kubernetes spells 64GiB as 64Gi, and 64kB as 64k. */}}
{{- $memory := toString .Values.memory | replace " " "" | upper | trimSuffix "B" | replace "I" "i" }}
{{- $resources := dict "requests" (dict "memory" (regexReplaceAll "K$" $memory "k")) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  labels: &labels
    app.kubernetes.io/name: ptcd
    app.kubernetes.io/instance: {{ .Release.Name }}
spec:
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.metricsPort | quote }}
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      priorityClassName: {{ quote .Values.priorityClassName }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: ptcd
          image: {{ .Values.image | quote }}
          args:
            - --node=$(NODE_NAME)
            - --dir=/var/lib/ptcd
            - --listen={{ $any }}:{{ .Values.port }}
            - --advertise=$(NODE_IP):{{ .Values.port }}
            - --metrics-listen={{ $any }}:{{ .Values.metricsPort }}
            - --catalog=etcd://{{ join "," .Values.etcd }}
            - --tls-dir=/etc/ptcd/tls
            - --etcd-tls-dir=/etc/ptcd/etcd
            - --shm-dir=/host-shm
            - --memory={{ .Values.memory }}
            - --log-format=json
            {{- range .Values.dataRoots }}
            - {{ printf "--data-root=%s" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          ports:
            - {name: grpc, containerPort: {{ .Values.port }}}
            - {name: metrics, containerPort: {{ .Values.metricsPort }}}
          readinessProbe:
            exec: {command: [ptcctl, node, list]}
            periodSeconds: 5
            timeoutSeconds: 5
          # For /dev/fuse, and for a mount that reaches the host.
          securityContext: {privileged: true}
          resources: {{ mergeOverwrite $resources .Values.resources | toJson }}
          volumeMounts:
            - {name: dir, mountPath: /var/lib/ptcd, mountPropagation: Bidirectional}
            - {name: shm, mountPath: /host-shm}
            - {name: tls, mountPath: /etc/ptcd/tls, readOnly: true}
            - {name: etcd-tls, mountPath: /etc/ptcd/etcd, readOnly: true}
            {{- range $index, $root := .Values.dataRoots }}
            - {name: data-{{ $index }}, mountPath: {{ quote $root }}, mountPropagation: HostToContainer}
            {{- end }}
      volumes:
        - {name: dir, hostPath: {path: {{ quote .Values.hostDir }}, type: DirectoryOrCreate}}
        - {name: shm, hostPath: {path: {{ quote .Values.shmDir }}, type: Directory}}
        - {name: tls, secret: {secretName: {{ quote .Values.tlsSecret }}, defaultMode: 0400}}
        - {name: etcd-tls, secret: {secretName: {{ quote .Values.etcdTlsSecret }}, defaultMode: 0400}}
        {{- range $index, $root := .Values.dataRoots }}
        - {name: data-{{ $index }}, hostPath: {path: {{ quote $root }}, type: Directory}}
        {{- end }}

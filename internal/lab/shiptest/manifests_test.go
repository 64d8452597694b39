package shiptest

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
)

// newCluster returns a control plane with the kube-proxy objects that kubeadm itself creates.
func newCluster(t *testing.T) *lab.Cluster {
	t.Helper()
	c := lab.New(t, "--allow-privileged=true")
	_, kubeconfig := c.Connect(t, lab.AdminToken)
	c.Run(t, lab.Tool(t, "kubeadm"), "init", "phase", "addon", "kube-proxy", "--kubeconfig="+kubeconfig,
		"--control-plane-endpoint="+lab.APIAddr, "--kubernetes-version=v1.34.3")
	return c
}

// strict fails on unknown or repeated fields, and on any warning.
func strict(t *testing.T, c *lab.Cluster, stdin string, args ...string) {
	t.Helper()
	c.Kubectl(t, stdin, append(args, "--validate=strict", "--warnings-as-errors")...)
}

func podTemplate(t *testing.T, c *lab.Cluster, daemonSet string) corev1.PodTemplateSpec {
	t.Helper()
	var ds struct {
		Spec struct{ Template corev1.PodTemplateSpec }
	}
	must(t, c.Request(http.MethodGet, "/apis/apps/v1/namespaces/kube-system/daemonsets/"+daemonSet, nil, &ds))
	return ds.Spec.Template
}

// patchKubeProxy relies on warnings, which is how the server reports unknown fields in a patch.
func patchKubeProxy(t *testing.T, c *lab.Cluster, file string) corev1.PodTemplateSpec {
	t.Helper()
	c.Kubectl(t, "", "-n", "kube-system", "patch", "daemonset", "kube-proxy", "--warnings-as-errors",
		"--patch-file="+root+"/deploy/sidecar/"+file)
	return podTemplate(t, c, "kube-proxy")
}

func applyStandalone(t *testing.T, c *lab.Cluster) corev1.PodTemplateSpec {
	t.Helper()
	strict(t, c, "", "apply", "-k", root+"/deploy/daemonset")
	return podTemplate(t, c, name)
}

func exporterIn(pod corev1.PodSpec) corev1.Container {
	return pod.Containers[slices.IndexFunc(pod.Containers, func(c corev1.Container) bool { return c.Name == name })]
}

func TestManifests(t *testing.T) {
	t.Parallel()
	lab.SkipIfQuick(t)
	if !lab.Isolated() {
		rerunInLab(t)
		return
	}
	c := newCluster(t)
	template := applyStandalone(t, c)
	standalone := template.Spec
	checkPortAnnotation(t, template)

	t.Run("standalone", func(t *testing.T) { checkConfined(t, standalone) })
	t.Run("rights", func(t *testing.T) { checkRights(t, c) })
	t.Run("sidecar", func(t *testing.T) { checkSidecar(t, c, exporterIn(standalone)) })
	t.Run("chart", func(t *testing.T) { checkChart(t, c) })
	t.Run("priority", func(t *testing.T) { checkPriority(t, c) })
}

func checkConfined(t *testing.T, pod corev1.PodSpec) {
	t.Helper()
	exporter := exporterIn(pod)
	want := &corev1.SecurityContext{
		RunAsUser: new(int64(0)), Privileged: new(false), AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
		Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}, Add: []corev1.Capability{"NET_ADMIN", "NET_RAW"}},
		SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
	}
	if diff := cmp.Diff(want, exporter.SecurityContext); diff != "" {
		t.Errorf("securityContext (-want +got):\n%s", diff)
	}
	if !pod.HostNetwork || pod.HostPID || pod.HostIPC {
		t.Error("want the host's network and none of its other namespaces")
	}
	for _, mount := range exporter.VolumeMounts {
		if volume(pod, mount.Name).HostPath != nil {
			t.Errorf("%s is a host mount", mount.MountPath)
		}
	}
	for _, probe := range []*corev1.Probe{exporter.LivenessProbe, exporter.ReadinessProbe} {
		if probe != nil && probe.TCPSocket == nil && !strings.HasPrefix(probe.HTTPGet.Path, "/-/") {
			t.Errorf("a probe uses %s, which is not about the process alone", probe.HTTPGet.Path)
		}
	}
	if r := exporter.Resources; r.Requests.Cpu().IsZero() || r.Requests.Memory().IsZero() || !r.Limits.Cpu().IsZero() {
		t.Errorf("want both requests and no CPU limit, got %v", r)
	}
}

// checkPortAnnotation wants the plugin to be told the port that the kubelet probes.
func checkPortAnnotation(t *testing.T, pod corev1.PodTemplateSpec) {
	t.Helper()
	exporter := exporterIn(pod.Spec)
	var want string
	if len(exporter.Ports) > 0 {
		want = fmt.Sprint(exporter.Ports[0].ContainerPort)
	} else {
		want = exporter.LivenessProbe.HTTPGet.Port.String()
	}
	if got := pod.Annotations["proxyhealth-exporter/port"]; got != want {
		t.Errorf("the port's annotation is %q, want %s", got, want)
	}
}

func volume(pod corev1.PodSpec, name string) corev1.Volume {
	return pod.Volumes[slices.IndexFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Name == name })]
}

func checkRights(t *testing.T, c *lab.Cluster) {
	rights := func(account string) (lines []string) {
		out := c.Kubectl(t, "", "auth", "can-i", "--list", "--as=system:serviceaccount:kube-system:"+account)
		for line := range strings.Lines(out) {
			lines = append(lines, strings.Join(strings.Fields(line), " "))
		}
		return lines
	}
	everyone := rights("nobody")
	got := slices.DeleteFunc(rights(name), func(line string) bool { return slices.Contains(everyone, line) })
	slices.Sort(got)
	want := []string{
		"endpointslices.discovery.k8s.io [] [] [list watch]", "nodes [] [] [list watch]",
		"servicecidrs.networking.k8s.io [] [] [list]", "services [] [] [list watch]",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func checkSidecar(t *testing.T, c *lab.Cluster, standalone corev1.Container) {
	before := podTemplate(t, c, "kube-proxy")
	patched := patchKubeProxy(t, c, "patch.yaml")
	checkConfined(t, patched.Spec)
	checkPortAnnotation(t, patched)
	if diff := cmp.Diff(before.Spec.Containers[0], patched.Spec.Containers[0]); diff != "" {
		t.Errorf("kube-proxy must stay first and unchanged (-before +after):\n%s", diff)
	}
	sidecar := exporterIn(patched.Spec)
	if sidecar.ReadinessProbe != nil || sidecar.StartupProbe != nil || sidecar.Lifecycle != nil || len(sidecar.Ports) > 0 ||
		len(patched.Spec.InitContainers) > 0 {
		t.Error("a probe, hook, port or init container could hold up kube-proxy")
	}
	if diff := cmp.Diff(standalone.Resources, sidecar.Resources); diff != "" || sidecar.Image != standalone.Image {
		t.Errorf("the sidecar's image %s or resources differ from the chart's:\n%s", sidecar.Image, diff)
	}
	if diff := cmp.Diff(patched, patchKubeProxy(t, c, "patch.yaml")); diff != "" {
		t.Errorf("a second patch changed the pod:\n%s", diff)
	}
	checkConfined(t, patchKubeProxy(t, c, "secure.yaml").Spec)
	if diff := cmp.Diff(before, patchKubeProxy(t, c, "remove.yaml")); diff != "" {
		t.Errorf("remove.yaml left a difference:\n%s", diff)
	}
}

// These stand-ins for the operator's definitions leave the spec unchecked.
const openCRD = `---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: %[2]s.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: %[1]s, plural: %[2]s}
  versions:
  - name: v1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, properties: {spec: {type: object, x-kubernetes-preserve-unknown-fields: true}}}}
`

func installOperatorCRDs(t *testing.T, c *lab.Cluster) {
	t.Helper()
	crds := fmt.Sprintf(openCRD, "PodMonitor", "podmonitors") + fmt.Sprintf(openCRD, "PrometheusRule", "prometheusrules")
	strict(t, c, crds, "apply", "-f", "-")
	c.Kubectl(t, crds, "wait", "--for=condition=Established", "-f", "-")
}

const everyValue = `
apiServer: https://api.example:6443
port: 9999
env: {PROXYHEALTH_COLLECTOR_CONNTRACK: false}
legacyIPTables: false
priorityClassName: system-node-critical
imagePullSecrets: [{name: registry}]
podLabels: {team: net}
podAnnotations: {note: "1"}
maxUnavailable: 3
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
      - matchExpressions: [{key: a, operator: Exists}]
      - matchFields: [{key: metadata.name, operator: In, values: [b]}]
    preferredDuringSchedulingIgnoredDuringExecution:
    - {weight: 1, preference: {matchExpressions: [{key: c, operator: Exists}]}}
web: {tlsSecret: tls, authSecret: auth, serverName: exporter.example}
flowSchema: {enabled: true, shares: 5}
podMonitor: {enabled: true, labels: {release: stack}}
prometheusRule: {enabled: true, labels: {release: stack}}
dashboard: {enabled: true, namespace: default, annotations: {folder: net}}
`

func checkChart(t *testing.T, c *lab.Cluster) {
	installOperatorCRDs(t, c)
	values := "--values=" + c.WriteFile(t, "values.yaml", everyValue)
	_, kubeconfig := c.Connect(t, lab.AdminToken)
	c.Run(t, lab.Tool(t, "helm"), "install", "second", chart, "--namespace=kube-system", "--kubeconfig="+kubeconfig, values)
	got := podTemplate(t, c, "second-"+name)
	if got.Labels["team"] != "net" || got.Annotations["note"] != "1" {
		t.Errorf("values did not reach the pod: %v", got)
	}
	checkPortAnnotation(t, got)
	checkAffinity(t, got.Spec.Affinity)
	strict(t, c, render(t, values), "apply", "--dry-run=server", "-f", "-")

	monitoring := render(t, values, "--set=daemonSet.enabled=false,flowSchema.enabled=false")
	if got := strings.Count(monitoring, "\nkind: "); got != 3 {
		t.Errorf("without the DaemonSet, want the monitor, the rules and the dashboard, got %d objects", got)
	}
}

// checkAffinity wants all that everyValue asks for, and no term that admits a Fargate node.
func checkAffinity(t *testing.T, got *corev1.Affinity) {
	t.Helper()
	want := parse[struct{ Affinity *corev1.Affinity }](t, everyValue).Affinity
	terms := want.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
	for i := range terms {
		terms[i].MatchExpressions = append(terms[i].MatchExpressions, corev1.NodeSelectorRequirement{
			Key: "eks.amazonaws.com/compute-type", Operator: corev1.NodeSelectorOpNotIn, Values: []string{"fargate"},
		})
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("affinity (-want +got):\n%s", diff)
	}
}

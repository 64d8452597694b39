package shiptest

import (
	"context"
	"debug/elf"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

const imageDirEnv = "SHIPTEST_IMAGE"

func TestImage(t *testing.T) {
	t.Parallel()
	lab.SkipIfQuick(t)
	if !lab.Isolated() {
		if os.Geteuid() != 0 {
			t.Skip("buildah and runc need root here")
		}
		rerunInLab(t, imageDirEnv+"="+buildImage(t))
		return
	}
	c := newCluster(t)
	c.Apply(t, lab.App("web", 2)...)
	c.Kubectl(t, "", "-n", "kube-system", "create", "configmap", name, "--from-literal=PROXYHEALTH_HEALTH_STALE_AFTER="+lab.StaleAfter.String())
	standalone, sidecar := applyStandalone(t, c).Spec, patchKubeProxy(t, c, "patch.yaml").Spec
	strict(t, c, render(t, "--set=legacyIPTables=false,apiServer=https://"+lab.APIAddr), "apply", "-f", "-")
	fromChart := podTemplate(t, c, name).Spec

	// Only the standalone default may need the kubernetes Service to work.
	viaService := netip.AddrPortFrom(lab.NodeIP(inet.IPv4), 6443).String()
	for _, tc := range []struct {
		name    string
		pod     corev1.PodSpec
		backend lab.Backend
		api     string
	}{
		{"standalone", standalone, lab.NFTables, viaService},
		{"chart-without-net-raw", fromChart, lab.IPTablesNFT, lab.APIAddr},
		{"sidecar", sidecar, lab.IPTablesLegacy, lab.APIAddr},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			node := c.AddNode(t, tc.name)
			lab.NewRelay(t, node.Listen(t, tc.api), func(ctx context.Context) (net.Conn, error) {
				return c.DialContext(ctx, "tcp", lab.APIAddr)
			})
			proxy := node.StartProxy(t, lab.ProxyOptions{Backend: tc.backend})
			for _, f := range inet.Families() {
				proxy.AwaitRule(t, f, lab.EndpointIP(f, 1).String())
			}
			e := startContainer(t, node, tc.pod)

			health := e.Await(t, lab.Healthy, lab.Healthy)
			if got := health.Family(inet.IPv6); got.Backend != tc.backend || !strings.Contains(strings.Join(got.Evidence, " "), "api") {
				t.Errorf("want %s judged against the API, got %s", tc.backend, health.Body)
			}
			e.checkProbes(t)
			if out, err := e.exec("/proxyhealth_exporter", "check", "--service", "default/web"); err != nil ||
				!strings.Contains(out, lab.EndpointIP(inet.IPv6, 1).String()) {
				t.Errorf("check: %v\n%s", err, out)
			}

			proxy.Freeze()
			if tc.backend == lab.NFTables {
				node.Run(t, "nft", "flush", "table", "ip6", "kube-proxy")
			} else {
				node.Run(t, tc.backend.IPTables(inet.IPv6), "-t", "nat", "-F")
			}
			e.Await(t, lab.Healthy, lab.Stale)
			e.checkProbes(t)
			if tc.api == viaService {
				// This also cuts the exporter off from the API.
				node.Run(t, "nft", "flush", "table", "ip", "kube-proxy")
				e.Await(t, lab.Stale, lab.Stale)
			}
			if log := e.Log(); strings.Contains(log, "forbidden") {
				t.Errorf("the account lacks a right:\n%s", log)
			}
		})
	}
}

// buildImage runs `make image`, and returns a directory with the image's rootfs
// and its configuration, image.json. No registry is needed: a few Debian
// packages stand in for both base images, with this machine's Go mounted.
func buildImage(t *testing.T) string {
	dir := t.TempDir()
	storage := []string{"--root=" + dir + "/storage", "--runroot=" + dir + "/run", "--storage-driver=vfs"}
	buildah := func(args ...string) string {
		return strings.TrimSpace(run(t, root, lab.Tool(t, "buildah"), append(storage, args...)...))
	}
	goEnv := parse[map[string]string](t, run(t, root, "go", "env", "-json"))
	run(t, root, "go", "list", "-deps", ".") // Downloads what the build reads.

	base := buildah("from", "scratch")
	run(t, ".", lab.Tool(t, "mmdebstrap"), "--quiet", "--variant=extract",
		"--include=apt,base-files,coreutils,dash,diffutils,findutils,grep,mawk,sed", "bookworm", dir+"/base")
	must(t, os.Symlink("mawk", dir+"/base/usr/bin/awk"))
	buildah("add", "--quiet", base, dir+"/base", "/")
	buildah("config", "--env=PATH=/goroot/bin:/usr/bin:/bin", "--env=GOMODCACHE=/gomod", "--env=GOCACHE=/gocache", "--env=GOPROXY=off", base)
	buildah("commit", "--quiet", "--rm", base, "localhost/base")

	// With any other network, buildah would write rules to this machine's firewall.
	flags := "IMAGE_FLAGS=--network=host --runtime=runc --pull-never --build-arg GO_IMAGE=localhost/base --build-arg DEBIAN_IMAGE=localhost/base" +
		" -v " + goEnv["GOROOT"] + ":/goroot:ro -v " + goEnv["GOMODCACHE"] + ":/gomod:ro -v " + goEnv["GOCACHE"] + ":/gocache"
	run(t, root, "make", "image", "TMPDIR="+dir, "BUILDER=buildah "+strings.Join(storage, " "), "IMAGE=localhost/exporter", flags)

	write(t, dir+"/image.json", buildah("inspect", "--type=image", "localhost/exporter"))
	run(t, ".", "cp", "-a", buildah("mount", buildah("from", "--pull-never", "localhost/exporter")), dir+"/rootfs")
	checkContents(t, dir+"/rootfs")
	return dir
}

// checkContents wants no program but ours and iptables, and every library that anything loads.
func checkContents(t *testing.T, rootfs string) {
	var programs []string
	present, neededBy := map[string]bool{}, map[string]string{}
	must(t, filepath.WalkDir(rootfs, func(path string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		present[d.Name()] = true
		if !d.Type().IsRegular() {
			return nil
		}
		if info, err := d.Info(); err == nil && info.Mode()&0o111 != 0 && !strings.Contains(d.Name(), ".so") {
			programs = append(programs, strings.TrimPrefix(path, rootfs))
		}
		if file, err := elf.Open(path); err == nil {
			defer file.Close()
			libraries, err := file.ImportedLibraries()
			for _, library := range libraries {
				neededBy[library] = d.Name()
			}
			return err
		}
		return nil
	}))
	if diff := cmp.Diff([]string{"/proxyhealth_exporter", "/usr/sbin/xtables-legacy-multi"}, programs); diff != "" {
		t.Errorf("programs in the image (-want +got):\n%s", diff)
	}
	for library, user := range neededBy {
		if !present[library] {
			t.Errorf("%s needs %s, which the image lacks", user, library)
		}
	}
}

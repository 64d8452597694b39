package kubelets

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/lab"
)

const (
	// Busybox is an image on every node. It sleeps unless a pod gives it a command.
	Busybox = "localhost/busybox:test"
	// kubernetesVersion is that of the default kube-proxy in tools.txt.
	kubernetesVersion = "1.34.3"
)

// Image is a container image made of this machine's files, with the libraries that they load.
type Image struct {
	Name       string
	Entrypoint []string
	// Files maps a path in the image to the file to copy there.
	Files map[string]string
	// Links maps a path in the image to the target of a symbolic link.
	Links map[string]string
}

// ExporterImage has the layout and entry point that deploy/Dockerfile gives, and needs no builder.
func ExporterImage(t lab.TB, name, binary string) Image {
	t.Helper()
	image := iptablesImage(t, "xtables-legacy-multi", "iptables-legacy", "ip6tables-legacy")
	image.Name, image.Entrypoint = name, []string{"/proxyhealth_exporter"}
	image.Files["/proxyhealth_exporter"] = binary
	return image
}

func kubeProxyImage(t lab.TB) Image {
	t.Helper()
	image := iptablesImage(t, "xtables-nft-multi",
		"iptables", "iptables-save", "iptables-restore", "ip6tables", "ip6tables-save", "ip6tables-restore")
	image.Name = "localhost/kube-proxy:v" + kubernetesVersion
	image.Files["/usr/local/bin/kube-proxy"] = lab.Tool(t, "kube-proxy")
	image.Files["/usr/sbin/nft"] = lab.Tool(t, "nft")
	// Without it nft lists "tcp" as 6, and a kube-proxy that restarts deletes every Service as a leftover.
	image.Files["/etc/protocols"] = "/etc/protocols"
	return image
}

func busyboxImage(t lab.TB) Image {
	t.Helper()
	return Image{
		Name: Busybox, Entrypoint: []string{"/busybox", "sleep", "inf"},
		Files: map[string]string{"/busybox": unpacked(t, "busybox-static", "bin/busybox")},
	}
}

// iptablesImage holds one of iptables' multi-call programs under the given names, and every extension.
func iptablesImage(t lab.TB, program string, names ...string) Image {
	t.Helper()
	image := Image{Files: map[string]string{"/usr/sbin/" + program: lab.Tool(t, program)}, Links: map[string]string{}}
	for _, name := range names {
		image.Links["/usr/sbin/"+name] = program
	}
	extensions, err := filepath.Glob("/usr/lib/*/xtables/*.so")
	must(t, err)
	for _, path := range extensions {
		image.Files[path] = path
	}
	return image
}

// loadedLibrary matches a path in ldd's output.
var loadedLibrary = regexp.MustCompile(`(/\S+) \(0x`)

// write saves the image as `docker save` would: one layer, a configuration and a manifest.
func (image Image) write(t lab.TB, n *lab.Namespace, path string) {
	t.Helper()
	files := maps.Clone(image.Files)
	// ldd fails if one of the files is static, and still lists what the others load.
	listing, _ := n.Try("", "ldd", slices.Collect(maps.Values(files))...)
	for _, match := range loadedLibrary.FindAllStringSubmatch(listing, -1) {
		files[match[1]] = match[1]
	}
	contents := map[string][]byte{}
	for name, source := range files {
		content, err := os.ReadFile(source)
		must(t, err)
		contents[name] = content
	}
	var layer bytes.Buffer
	writeTar(t, &layer, contents, image.Links)

	type object = map[string]any
	digest := fmt.Sprintf("sha256:%x", sha256.Sum256(layer.Bytes()))
	config, err := json.Marshal(object{
		"os": "linux", "architecture": runtime.GOARCH,
		"config": object{"Entrypoint": image.Entrypoint, "Env": []string{"PATH=/usr/sbin"}, "User": "0"},
		"rootfs": object{"type": "layers", "diff_ids": []string{digest}},
	})
	must(t, err)
	manifest := fmt.Appendf(nil, `[{"Config": "config.json", "RepoTags": [%q], "Layers": ["layer.tar"]}]`, image.Name)

	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	archive, err := os.Create(path)
	must(t, err)
	parts := map[string][]byte{"layer.tar": layer.Bytes(), "config.json": config, "manifest.json": manifest}
	writeTar(t, archive, parts, nil)
	must(t, archive.Close())
}

func writeTar(t lab.TB, w io.Writer, files map[string][]byte, links map[string]string) {
	t.Helper()
	archive := tar.NewWriter(w)
	for name, content := range files {
		name = strings.TrimPrefix(name, "/")
		must(t, archive.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(content))}))
		_, err := archive.Write(content)
		must(t, err)
	}
	for name, target := range links {
		name = strings.TrimPrefix(name, "/")
		must(t, archive.WriteHeader(&tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: target}))
	}
	must(t, archive.Close())
}

package capture

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/common/version"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/kernel/ipvs"
)

// member is one file in a snapshot.
type member struct {
	name    string
	content interface {
		io.WriterTo
		Size() int64
	}
}

// Write writes a snapshot file.
func (e *Evidence) Write(w io.Writer) error {
	members, err := e.members()
	if err != nil {
		return err
	}
	const perMember = 4 * 512 // at most, for tar's headers and padding
	var size int64
	for _, m := range members {
		size += m.content.Size() + perMember
	}
	if size > maxSize {
		return fmt.Errorf("the snapshot would unpack to %d MiB, which is %w", size>>20, errTooLarge)
	}

	packed := gzip.NewWriter(w)
	archive := tar.NewWriter(packed)
	for _, m := range members {
		header := &tar.Header{Name: m.name, Size: m.content.Size(), Mode: 0o600, ModTime: e.At}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		if _, err := m.content.WriteTo(archive); err != nil {
			return err
		}
	}
	return cmp.Or(archive.Close(), packed.Close())
}

// members returns the files, with the manifest first so that a reader learns the version at once.
func (e *Evidence) members() ([]member, error) {
	var (
		members []member
		failure error
	)
	asJSON := func(name string, value any) member {
		data, err := json.MarshalIndent(value, "", " ")
		failure = cmp.Or(failure, err)
		return member{name, bytes.NewReader(append(data, '\n'))}
	}
	if e.NFTables != nil {
		members = append(members, member{nftablesFile, e.NFTables})
	}
	for id, text := range e.IPTables {
		members = append(members, member{listingName(id), strings.NewReader(text)})
	}
	if e.API.Synced {
		data, err := saveObjects(e.API, e.NodeName)
		failure, members = cmp.Or(failure, err), append(members, member{objectsFile, bytes.NewReader(data)})
	}
	if e.KubeProxy.Status.Tried {
		members = append(members, asJSON(kubeProxyFile, saveProxy(e.KubeProxy)))
	}
	for _, f := range inet.Families() {
		for _, t := range e.Tables(f) {
			if t.ID == dataplane.BackendIPVS.Tables(f)[0] {
				members = append(members, asJSON(ipvsName(f), ipvs.Save(t)))
			}
		}
	}
	if e.HostStatus.Tried {
		members = append(members, asJSON(hostFile, savedHost{outcomeOf(e.HostStatus), e.Host}))
	}
	if len(e.IPSets) > 0 {
		members = append(members, asJSON(ipsetsFile, e.IPSets))
	}
	if len(e.HealthAnswers) > 0 {
		members = append(members, asJSON(healthFile, e.HealthAnswers))
	}
	if e.Saved == nil {
		members = append(members, asJSON(detailsFile, e.Details))
	}
	if e.Status != nil {
		members = append(members, member{statusFile, bytes.NewReader(e.Status)})
	}
	slices.SortFunc(members, func(a, b member) int { return cmp.Compare(a.name, b.name) })

	m := e.manifest()
	for _, member := range members {
		m.Files = append(m.Files, member.name)
	}
	members = slices.Insert(members, 0, asJSON(manifestFile, m))
	return members, failure
}

func (e *Evidence) manifest() *manifest {
	m := &manifest{
		FormatVersion: formatVersion, Time: e.At.UTC(), Node: e.NodeName,
		Exporter: version.Version, Kernel: e.Details.Kernel, ByteOrder: nativeByteOrder(),
	}
	if saved := e.Saved; saved != nil {
		m.IPTablesVariantUnknown, m.Notes = saved.IPTablesVariantUnknown, saved.Notes
		for _, f := range inet.Families() {
			*m.family(f) = familyManifest{Given: saved.Given[f], Partial: saved.Partial[f]}
		}
		if e.API.Given {
			m.API = &apiManifest{Partial: saved.PartialObjects, EndpointNodes: true}
		}
		return m
	}
	for _, f := range inet.Families() {
		family := m.family(f)
		family.Given = true
		for _, r := range e.Rules[f] {
			family.Readers = append(family.Readers, readerManifest{r.Source, r.Backends, outcomeOf(r.Status)})
		}
	}
	if e.API.Given {
		m.API = &apiManifest{outcome: outcomeOf(e.API.Status), BehindSince: e.API.BehindSince, EndpointNodes: true}
	}
	return m
}

// WriteFile gives what write writes a name, and only once it is whole. The file is private
// to the user. A pipe or a device, which can't be replaced, is written to directly.
func WriteFile(path string, write func(io.Writer) error) (err error) {
	defer func() {
		if err != nil {
			err = inFile(path, err)
		}
	}()
	target := path
	switch info, err := os.Stat(path); {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		f, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		return cmp.Or(write(f), f.Close())
	default:
		if target, err = filepath.EvalSymlinks(path); err != nil {
			return err
		}
	}
	f, err := os.CreateTemp(filepath.Dir(target), ".snapshot-*.partial")
	if err != nil {
		return err
	}
	if err = cmp.Or(write(f), f.Sync(), f.Close()); err == nil {
		err = os.Rename(f.Name(), target)
	}
	if err != nil {
		_ = os.Remove(f.Name())
	}
	return err
}

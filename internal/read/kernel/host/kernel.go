package host

import (
	"compress/gzip"
	"io"
	"os"
	"regexp"

	"golang.org/x/sys/unix"
)

// KernelRelease returns what "uname -r" prints, or "".
func KernelRelease() string {
	var name unix.Utsname
	if err := unix.Uname(&name); err != nil {
		return ""
	}
	return unix.ByteSliceToString(name.Release[:])
}

// KernelOptions says which of some options, such as "IP_VS", the kernel was built with or has a module for.
// It returns nil if the kernel's configuration can't be read. In a container only /proc/config.gz can.
func KernelOptions(names []string) map[string]bool {
	config, err := readGzip("/proc/config.gz")
	if err != nil {
		config, err = os.ReadFile("/boot/config-" + KernelRelease())
	}
	if err != nil {
		return nil
	}
	has := map[string]bool{}
	for _, name := range names {
		has[name] = regexp.MustCompile(`\nCONFIG_` + name + `=[ym]\n`).Match(config)
	}
	return has
}

func readGzip(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := gzip.NewReader(f)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(text)
}

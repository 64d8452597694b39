package fleet

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

// Snapshot runs snapshot on a node, and returns the file once all of it has arrived.
func (c *Client) Snapshot(ctx context.Context, node string, messages io.Writer) ([]byte, error) {
	o, err := c.run(ctx, node, "snapshot", "--file=-")
	if err != nil {
		return nil, err
	}
	if o.code != ExitOK {
		return nil, o.failure("snapshot")
	}
	fmt.Fprint(messages, printableLines(string(o.stderr)))
	return o.stdout, checkWhole(o.stdout)
}

// checkWhole goes by gzip's checksum, because an exec whose connection is cut can end as if it had succeeded.
func checkWhole(snapshot []byte) error {
	r, err := gzip.NewReader(bytes.NewReader(snapshot))
	if err == nil {
		_, err = io.Copy(io.Discard, r)
	}
	if err != nil {
		return fmt.Errorf("the snapshot did not arrive whole: %w", err)
	}
	return nil
}

// Save writes a file that only its owner can read. If that fails, whatever was at the path stays as it was.
func Save(path string, data []byte) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("write %s: %w", path, cmp.Or(errors.Unwrap(err), err)) // without the temporary name
		}
	}()
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return os.WriteFile(path, data, 0o600) // a pipe or a device, which a rename would replace
	}
	f, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	_, err = f.Write(data)
	if err = cmp.Or(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	return os.Rename(f.Name(), path)
}

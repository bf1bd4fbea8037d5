const zlib = require('zlib');
let total = 0;
for (let i = 0; i < 20000; i++) {
  const text = JSON.stringify({ i, list: Array.from({ length: 50 }, (_, j) => i * j) });
  total += JSON.parse(zlib.inflateSync(zlib.deflateSync(Buffer.from(text)))).list.length;
}
console.log(total);

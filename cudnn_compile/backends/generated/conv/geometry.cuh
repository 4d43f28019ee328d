// X is IMAGES by C by H by W, DY or Y is IMAGES by K by P by Q, and a filter is R by S.
constexpr int C = $c, K = $k, R = $r, S = $s;
constexpr int STRIDE_H = $stride_h, STRIDE_W = $stride_w, DILATE_H = $dilate_h, DILATE_W = $dilate_w;
constexpr int PAD_H = $pad_h, PAD_W = $pad_w;
constexpr int WINDOW = $window;  // the rows of DY that one row of X meets
constexpr bool FLIPPED = $flipped;
// These may vary.
#define IMAGES $images
#define H $h
#define W $w
#define P $p
#define Q $q
// So may the strides, in elements.
#define X_IMAGE $x_image
#define X_CHANNEL $x_channel
#define X_ROW $x_row
#define X_COLUMN $x_column
#define DY_IMAGE $dy_image
#define DY_ROW $dy_row
#define DY_COLUMN $dy_column
